# deploy/render made this from the chart. docs/install.md says how to use it.
# Removes our tables and socket programs from every node. Apply it once another proxy has its rules there.
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: nftsvc-cleanup
  namespace: kube-system
  labels:
    k8s-app: nftsvc-cleanup
spec:
  selector:
    matchLabels:
      k8s-app: nftsvc-cleanup
  template:
    metadata:
      labels:
        k8s-app: nftsvc-cleanup
    spec:
      hostNetwork: true
      priorityClassName: "system-node-critical"
      tolerations:
        - operator: Exists
      nodeSelector:
        kubernetes.io/os: linux
      # On a node that still runs the daemon, the pod stays pending.
      affinity:
        podAntiAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            - topologyKey: kubernetes.io/hostname
              labelSelector:
                matchLabels:
                  k8s-app: nftsvc
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 1
      initContainers:
        - name: cleanup
          image: "localhost/nftsvc:0.1.0"
          imagePullPolicy: IfNotPresent
          command: [/usr/local/bin/nftsvc, cleanup]
          securityContext:
            privileged: true
          volumeMounts:
            - name: bpf
              mountPath: /sys/fs/bpf
      containers:
        # A DaemonSet's pod cannot finish, so being ready stands for that.
        - name: done
          image: "registry.k8s.io/pause:3.10"
      volumes:
        - name: bpf
          hostPath:
            path: /sys/fs/bpf
            type: Directory
