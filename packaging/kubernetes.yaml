# Deploys two nodes. Set `image` to your image, and create the secret first:
#   kubectl create secret generic pgjobd --from-file=database-url=FILE
apiVersion: apps/v1
kind: Deployment
metadata:
  name: pgjobd
spec:
  replicas: 2
  selector:
    matchLabels: { app.kubernetes.io/name: pgjobd }
  template:
    metadata:
      labels: { app.kubernetes.io/name: pgjobd }
    spec:
      # The termination timeout must exceed the daemon's --grace period.
      terminationGracePeriodSeconds: 40
      automountServiceAccountToken: false
      # Service links would inject environment variables named PGJOBD_*, the prefix of the daemon's settings.
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        seccompProfile: { type: RuntimeDefault }
      containers:
        - name: pgjobd
          image: pgjobd:0.2.0
          env:
            - name: PGJOBD_DATABASE_URL
              valueFrom:
                secretKeyRef: { name: pgjobd, key: database-url }
            - { name: PGJOBD_MODULES, value: /modules }
            - { name: PGJOBD_LOG_FORMAT, value: json }
          ports:
            - { name: admin, containerPort: 8093 }
          # /ping responds without a database connection, so a database outage does not restart pods.
          livenessProbe:
            httpGet: { path: /ping, port: admin }
            timeoutSeconds: 5
          readinessProbe:
            httpGet: { path: /healthcheck, port: admin }
            timeoutSeconds: 5
          # A memory limit must allow for --script-memory per worker.
          resources:
            requests: { cpu: 100m, memory: 256Mi }
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL] }
          volumeMounts:
            - { name: modules, mountPath: /modules, readOnly: true }
      volumes:
        - name: modules
          configMap: { name: pgjobd-modules, optional: true }
---
apiVersion: v1
kind: Service
metadata:
  name: pgjobd
spec:
  selector: { app.kubernetes.io/name: pgjobd }
  ports:
    - { name: admin, port: 8093, targetPort: admin }
