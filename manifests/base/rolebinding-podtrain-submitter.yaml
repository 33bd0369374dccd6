# Written by `make manifests`. Change it with a kustomize overlay.
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: podtrain-submitter
  labels:
    app.kubernetes.io/part-of: podtrain
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: podtrain-submitter
subjects:
- kind: Group
  name: podtrain-submitters
  apiGroup: rbac.authorization.k8s.io
