# deploy/render made this from the chart. docs/install.md says how to use it.
# All that nftsvc asks of the API server. kube-proxy's role, system:node-proxier, covers it.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: nftsvc
  namespace: kube-system
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: nftsvc
rules:
  - apiGroups: [""]
    resources: [nodes, services]
    verbs: [list, watch]
  - apiGroups: [discovery.k8s.io]
    resources: [endpointslices]
    verbs: [list, watch]
  - apiGroups: [networking.k8s.io]
    resources: [servicecidrs]
    verbs: [list, watch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: nftsvc
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: nftsvc
subjects:
  - kind: ServiceAccount
    name: nftsvc
    namespace: kube-system
