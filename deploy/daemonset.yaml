# deploy/render made this from the chart. docs/install.md says how to use it.
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: nftsvc
  namespace: kube-system
  labels:
    k8s-app: nftsvc
spec:
  minReadySeconds: 5
  # The new pod starts beside the old one, and takes its ports when it stops. So the pod declares no port:
  # the scheduler would keep the two apart.
  updateStrategy:
    type: RollingUpdate
    rollingUpdate:
      maxSurge: 1
      maxUnavailable: 0
  selector:
    matchLabels:
      k8s-app: nftsvc
  template:
    metadata:
      labels:
        k8s-app: nftsvc
    spec:
      serviceAccountName: nftsvc
      hostNetwork: true
      priorityClassName: "system-node-critical"
      tolerations:
        - operator: Exists
      nodeSelector:
        kubernetes.io/os: linux
      initContainers:
        # Only the conntrack settings need every privilege.
        - name: settings
          image: "localhost/nftsvc:0.1.0"
          imagePullPolicy: IfNotPresent
          command: [/usr/local/bin/nftsvc, run, --config=/var/lib/kube-proxy/config.conf, --init-only]
          securityContext:
            privileged: true
          volumeMounts:
            - name: config
              mountPath: /var/lib/kube-proxy
      containers:
        - name: nftsvc
          image: "localhost/nftsvc:0.1.0"
          imagePullPolicy: IfNotPresent
          command:
            - /usr/local/bin/nftsvc
            - run
            - --config=/var/lib/kube-proxy/config.conf
            - --hostname-override=$(NODE_NAME)
            - --ready-file=/dev/shm/ready
          env:
            - name: NODE_NAME
              valueFrom:
                fieldRef:
                  fieldPath: spec.nodeName
          # A rollout goes on only once this pod follows the cluster. A request for /readyz cannot tell,
          # because the proxy that it replaces still has the port.
          startupProbe:
            exec:
              command: [/usr/local/bin/nftsvc, ready, /dev/shm/ready]
            periodSeconds: 1
            timeoutSeconds: 5
            failureThreshold: 600
          readinessProbe:
            httpGet:
              host: "127.0.0.1"
              port: 10256
              path: /livez
            timeoutSeconds: 5
            periodSeconds: 2
          livenessProbe:
            httpGet:
              host: "127.0.0.1"
              port: 10256
              path: /livez
            timeoutSeconds: 5
            periodSeconds: 10
            failureThreshold: 6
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
