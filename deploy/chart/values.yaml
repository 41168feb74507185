# No image is published: docs/install.md says how to build one.
image: localhost/nftsvc:0.1.0
imagePullPolicy: IfNotPresent
imagePullSecrets: []

# Run only on the nodes that have the label nftsvc/trial=true.
trial: false

# kube-proxy's ConfigMap, and its key that holds the configuration. It is mounted at /var/lib/kube-proxy.
configMap:
  name: kube-proxy
  key: config.conf
# The fields of a KubeProxyConfiguration, to use in place of that ConfigMap. A change rolls the pods.
config: {}
# The API server's URL, such as https://192.0.2.1:6443, in place of the one in the ConfigMap's kubeconfig.
# Give it with `config`: the default there is the cluster IP of `kubernetes`, which nobody serves on a new node.
apiServer: ""
# More flags of `nftsvc run`.
extraArgs: []

# Balancing at connect() time: see docs/socket-lb.md.
socketLB:
  enabled: false
  pods: false
  localhost: false
  # Where the nodes have cgroup v2.
  cgroup: /sys/fs/cgroup

# Direct return: see docs/direct-return.md.
xdp:
  # The nodes' interfaces to each other and to the clients, such as [eth0].
  interfaces: []
  generic: false

# Where the probes find the configuration's healthzBindAddress.
health:
  host: 127.0.0.1
  port: 10256
# A rollout starts the new pod beside the old one, and stops the old one when the new has been ready this long.
minReadySeconds: 5
# On how many nodes at a time: a number, or a share such as 10%. With anything but 1, minReadySeconds
# is 0: Kubernetes can leave a rollout unfinished that has both.
maxSurge: 1

# These two need the Prometheus operator, and a metricsBindAddress that it can reach, such as 0.0.0.0:10249.
# Without the PodMonitor, the alerts need another scrape with job="nftsvc".
podMonitor:
  enabled: false
  port: 10249
  labels: {}
alerts:
  enabled: false
  labels: {}

# In place of the daemon, a DaemonSet that removes our rules. Another proxy must serve by then.
cleanup:
  enabled: false
  pauseImage: registry.k8s.io/pause:3.10

priorityClassName: system-node-critical
nodeSelector:
  kubernetes.io/os: linux
affinity: {}
tolerations:
  - operator: Exists
podAnnotations: {}
resources:
  requests:
    cpu: 10m
    memory: 32Mi
