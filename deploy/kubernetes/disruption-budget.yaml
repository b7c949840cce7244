apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: isotoken
  labels:
    app.kubernetes.io/name: isotoken
spec:
  maxUnavailable: 1
  # A pod that cannot start must not hold up the draining of its node.
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      app.kubernetes.io/name: isotoken
