# Everything that Sandlease's kubernetes provider does, and no more, in one namespace:
#
#     kubectl create namespace sandboxes
#     kubectl apply -n sandboxes -f deploy/kubernetes-rbac.yaml
#
# Use a namespace that holds nothing else: whoever may create Jobs can read all of its Secrets.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: sandlease
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: sandlease
rules:
  - apiGroups: [batch]
    resources: [jobs]
    verbs: [create, get, list, patch, delete]
  - apiGroups: [""]
    resources: [pods]
    verbs: [list, watch, deletecollection]
  # A pod's init reports its workdir there.
  - apiGroups: [""]
    resources: [pods/log]
    verbs: [get]
  # A WebSocket opens with a GET. Newer clusters check it against `create` as well.
  - apiGroups: [""]
    resources: [pods/exec, pods/portforward]
    verbs: [get, create]
  - apiGroups: [""]
    resources: [secrets]
    verbs: [create, list, deletecollection]
  - apiGroups: [networking.k8s.io]
    resources: [networkpolicies]
    verbs: [create, list, deletecollection]
  # Only for drives.
  - apiGroups: [""]
    resources: [persistentvolumeclaims]
    verbs: [create, list, watch, deletecollection]
  # The only place where a cluster says why it refused a Job's pod.
  - apiGroups: [""]
    resources: [events]
    verbs: [list, watch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: sandlease
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: sandlease
subjects:
  - kind: ServiceAccount
    name: sandlease
