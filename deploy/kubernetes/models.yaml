# One download serves every pod. Pods are on several nodes, so the storage class must allow
# ReadWriteMany; name one in storageClassName if the default does not.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: isotoken-models
  labels:
    app.kubernetes.io/name: isotoken
spec:
  accessModes: [ReadWriteMany]
  resources:
    requests:
      storage: 100Gi
