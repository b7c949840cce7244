# No session affinity: any pod gives the same reply.
apiVersion: v1
kind: Service
metadata:
  name: isotoken
  labels:
    app.kubernetes.io/name: isotoken
spec:
  selector:
    app.kubernetes.io/name: isotoken
  ports:
    - name: http
      port: 8000
      targetPort: http
