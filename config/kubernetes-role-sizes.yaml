# Optional, beside kubernetes-role.yaml. It lets the agent count the CPUs, and see how large a pilot can be.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {name: agent-sizes, namespace: dirac-wms}
rules:
  - {apiGroups: [""], resources: [resourcequotas, limitranges], verbs: [list]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: agent-sizes, namespace: dirac-wms}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: agent-sizes}
subjects: [{kind: ServiceAccount, name: agent, namespace: dirac-wms}]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: dirac-wms-agent-sizes}
rules:
  - {apiGroups: [""], resources: [nodes], verbs: [list]}
  # Where the Cluster Autoscaler runs, pilots aren't sized by today's nodes.
  - {apiGroups: [""], resources: [configmaps], resourceNames: [cluster-autoscaler-status], verbs: [get]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: dirac-wms-agent-sizes}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: dirac-wms-agent-sizes}
subjects: [{kind: ServiceAccount, name: agent, namespace: dirac-wms}]
