# A site on Kubernetes. docs/sites/batch/kubernetes.md has the details.
site: example
ces:
  - type: kubernetes
    queue: dirac-wms            # the namespace, which kubernetes-role.yaml makes
    # What each pilot's Pod requests, and is limited to.
    slots: 4
    memory_mb: 8000
    disk_mb: 20000
    lifetime_seconds: 43200
    options:
      # Leave both out for kubectl's own choice, or for an agent that runs in the cluster.
      kubeconfig: ~/.kube/config
      context: physics
      # Jobs run in this image too, so it needs their software as well as Python.
      image: docker.io/library/python:3.13-slim
      node_selector: {pool: batch}
      tolerations:
        - {key: dedicated, value: batch, effect: NoSchedule}
      labels: {team: physics}
      # Anything else for the Pod. Note the `|`.
      pod_patch: |
        spec:
          volumes:
            - name: cvmfs
              persistentVolumeClaim: {claimName: cvmfs, readOnly: true}
          containers:
            - name: pilot
              volumeMounts:
                - {name: cvmfs, mountPath: /cvmfs, readOnly: true, mountPropagation: HostToContainer}
