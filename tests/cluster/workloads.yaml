# The pods and Services of the cluster. kubelab/addresses.py knows these addresses and ports.
apiVersion: apps/v1
kind: Deployment
metadata: {name: web}
spec:
  replicas: 2
  strategy: {rollingUpdate: {maxUnavailable: 0, maxSurge: 2}}
  selector: {matchLabels: {app: web}}
  template:
    metadata: {labels: {app: web}}
    spec:
      # Long enough for a proxy on a busy machine to hear that the pod is leaving.
      terminationGracePeriodSeconds: 15
      containers:
        - {name: web, image: "localhost/pod:lab", args: [serve], readinessProbe: {tcpSocket: {port: 8080}, periodSeconds: 1}}
---
apiVersion: v1
kind: Pod
metadata: {name: east, labels: {app: east}}
spec:
  nodeName: n1
  containers: [{name: east, image: "localhost/pod:lab", args: [serve]}]
---
apiVersion: v1
kind: Pod
metadata: {name: west}
spec:
  nodeName: n2
  containers: [{name: west, image: "localhost/pod:lab", args: [serve]}]
---
apiVersion: apps/v1
kind: DaemonSet
metadata: {name: client}
spec:
  selector: {matchLabels: {app: client}}
  template:
    metadata: {labels: {app: client}}
    spec:
      containers: [{name: client, image: "localhost/pod:lab", args: [client]}]
---
apiVersion: v1
kind: Service
metadata: {name: web}
spec:
  type: NodePort
  ipFamilyPolicy: RequireDualStack
  clusterIP: 10.96.0.80
  clusterIPs: [10.96.0.80, "fd00:96::80"]
  selector: {app: web}
  ports: [{port: 80, targetPort: 8080, nodePort: 30080}]
---
apiVersion: v1
kind: Service
metadata: {name: east}
spec:
  type: LoadBalancer
  externalTrafficPolicy: Local
  healthCheckNodePort: 30999
  ipFamilyPolicy: RequireDualStack
  clusterIP: 10.96.0.81
  clusterIPs: [10.96.0.81, "fd00:96::81"]
  selector: {app: east}
  ports:
    - {name: tcp, port: 80, targetPort: 8080, nodePort: 30081}
    - {name: udp, protocol: UDP, port: 80, targetPort: 8080, nodePort: 30081}
---
# The test routes these addresses to a node that lacks the pod.
apiVersion: v1
kind: Service
metadata: {name: direct, annotations: {nftsvc/forwarding: direct}}
spec:
  externalIPs: [192.0.2.80, "fd00:80::80"]
  externalTrafficPolicy: Local
  ipFamilyPolicy: RequireDualStack
  selector: {app: east}
  ports:
    - {name: tcp, port: 80, targetPort: 8080}
    - {name: udp, protocol: UDP, port: 80, targetPort: 8080}
---
# The test moves its endpoint between east and west, to see whose rules decide.
apiVersion: v1
kind: Service
metadata: {name: moving}
spec:
  ipFamilyPolicy: RequireDualStack
  clusterIP: 10.96.0.82
  clusterIPs: [10.96.0.82, "fd00:96::82"]
  ports: [{port: 80, targetPort: 8080}]
---
# `kubeadm upgrade` asks this pod for the address of the API server, which here runs outside the nodes.
apiVersion: v1
kind: Pod
metadata:
  name: kube-apiserver-n1
  namespace: kube-system
  labels: {component: kube-apiserver, tier: control-plane}
  annotations: {kubeadm.kubernetes.io/kube-apiserver.advertise-address.endpoint: "192.168.9.1:6443"}
spec:
  nodeName: n1
  hostNetwork: true
  containers: [{name: kube-apiserver, image: "localhost/pod:lab"}]
