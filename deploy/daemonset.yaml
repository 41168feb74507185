# Reads kubeadm's ConfigMap, kube-proxy. Put your own image in both places. See docs/kube-proxy.md.
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: nftsvc
  namespace: kube-system
  labels:
    k8s-app: nftsvc
spec:
  minReadySeconds: 5
  selector:
    matchLabels:
      k8s-app: nftsvc
  template:
    metadata:
      labels:
        k8s-app: nftsvc
    spec:
      serviceAccountName: nftsvc
      priorityClassName: system-node-critical
      hostNetwork: true
      nodeSelector:
        kubernetes.io/os: linux
      tolerations:
        - operator: Exists
      initContainers:
        # Only the conntrack settings need more than NET_ADMIN.
        - name: settings
          image: localhost/nftsvc:0.1.0
          command: [/usr/local/bin/nftsvc, run, --config=/var/lib/kube-proxy/config.conf, --init-only]
          securityContext:
            privileged: true
          volumeMounts:
            - name: config
              mountPath: /var/lib/kube-proxy
      containers:
        - name: nftsvc
          image: localhost/nftsvc:0.1.0
          command: [/usr/local/bin/nftsvc, run, --config=/var/lib/kube-proxy/config.conf, --hostname-override=$(NODE_NAME)]
          env:
            - name: NODE_NAME
              valueFrom:
                fieldRef:
                  fieldPath: spec.nodeName
          # A rollout goes on to the next node only once this one follows the cluster.
          readinessProbe:
            httpGet:
              host: 127.0.0.1
              port: 10256
              path: /readyz
            periodSeconds: 2
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
              add: [NET_ADMIN]
          resources:
            requests:
              cpu: 10m
              memory: 32Mi
          volumeMounts:
            - name: config
              mountPath: /var/lib/kube-proxy
      volumes:
        - name: config
          configMap:
            name: kube-proxy
