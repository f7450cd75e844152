apiVersion: apps/v1
kind: Deployment
metadata:
  name: inferq-exporter
spec:
  selector:
    matchLabels: {app: inferq-exporter}
  template:
    metadata:
      labels: {app: inferq-exporter}
      annotations: {prometheus.io/scrape: "true", prometheus.io/port: "9401"}
    spec:
      terminationGracePeriodSeconds: 5
      # Kubernetes would add variables such as INFERQ_GATEWAY_PORT.
      enableServiceLinks: false
      securityContext: {runAsNonRoot: true, fsGroup: 10001}
      containers:
        - name: exporter
          image: inferq
          envFrom:
            - configMapRef: {name: inferq}
          env:
            - name: INFERQ_REDIS
              valueFrom: {secretKeyRef: {name: inferq, key: monitor-url}}
          args: [exporter]
          ports:
            - {name: metrics, containerPort: 9401}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: inferq-jobs
spec:
  selector:
    matchLabels: {app: inferq-jobs}
  template:
    metadata:
      labels: {app: inferq-jobs}
    spec:
      terminationGracePeriodSeconds: 5
      # Kubernetes would add variables such as INFERQ_GATEWAY_PORT.
      enableServiceLinks: false
      securityContext: {runAsNonRoot: true, fsGroup: 10001}
      containers:
        - name: jobs
          image: inferq
          envFrom:
            - configMapRef: {name: inferq}
          env:
            - name: INFERQ_REDIS
              valueFrom: {secretKeyRef: {name: inferq, key: jobs-url}}
          args: [jobs]
