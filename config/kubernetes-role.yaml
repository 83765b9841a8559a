# All that an agent needs in a Kubernetes cluster. docs/sites/batch/kubernetes.md has the details.
#   kubectl apply -f kubernetes-role.yaml
apiVersion: v1
kind: Namespace
metadata:
  name: dirac-wms
  labels:
    # Lower it if options.pod_patch adds what this level forbids, such as a hostPath.
    pod-security.kubernetes.io/enforce: restricted
---
apiVersion: v1
kind: ServiceAccount
metadata: {name: agent, namespace: dirac-wms}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {name: agent, namespace: dirac-wms}
rules:
  - {apiGroups: [batch], resources: [jobs], verbs: [create, list, delete]}
  - {apiGroups: [""], resources: [secrets], verbs: [create]}
  - {apiGroups: [""], resources: [pods, events], verbs: [list]}
  - {apiGroups: [""], resources: [pods/log], verbs: [get]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: agent, namespace: dirac-wms}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: agent}
subjects: [{kind: ServiceAccount, name: agent, namespace: dirac-wms}]
