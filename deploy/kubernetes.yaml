# See docs/kubernetes.md. Set the image, and create the Secret named threadgate first.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: threadgate
  labels: {app.kubernetes.io/name: threadgate}
spec:
  replicas: 2
  selector:
    matchLabels: {app.kubernetes.io/name: threadgate}
  strategy:
    # A replica that stops hands its runs over, so its successor must be up first.
    rollingUpdate: {maxUnavailable: 0, maxSurge: 1}
  template:
    metadata:
      labels: {app.kubernetes.io/name: threadgate}
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "8000"
    spec:
      # The preStop pause (5), THREADGATE_SHUTDOWN_GRACE_SECONDS (25), closing down (15), and 5 to spare.
      terminationGracePeriodSeconds: 50
      automountServiceAccountToken: false
      # These would add variables named THREADGATE_*, after the Service.
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {app.kubernetes.io/name: threadgate}
      containers:
        - name: threadgate
          # Yours, with your project in /app: see docs/docker.md.
          image: registry.example.com/your-project:1
          ports:
            - {name: http, containerPort: 8000}
          envFrom:
            - secretRef: {name: threadgate}
          env:
            - {name: THREADGATE_SHUTDOWN_GRACE_SECONDS, value: "25"}
          resources:
            requests: {cpu: "1", memory: 512Mi}
            limits: {memory: 2Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: tmp, mountPath: /tmp}
          # The port opens only after the graphs are imported and the database is migrated.
          startupProbe:
            httpGet: {path: /ok, port: http}
            periodSeconds: 2
            timeoutSeconds: 2
            failureThreshold: 150
          # Patient, because a node that blocks the event loop is not a crash.
          livenessProbe:
            httpGet: {path: /ok, port: http}
            periodSeconds: 20
            timeoutSeconds: 10
            failureThreshold: 6
          readinessProbe:
            httpGet: {path: /ready, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
            failureThreshold: 3
          lifecycle:
            # The port closes at SIGTERM, and proxies need a moment to learn that the pod is going.
            preStop:
              exec:
                command: [sleep, "5"]
      volumes:
        - name: tmp
          emptyDir: {sizeLimit: 256Mi}
---
apiVersion: v1
kind: Service
metadata:
  name: threadgate
  labels: {app.kubernetes.io/name: threadgate}
spec:
  selector: {app.kubernetes.io/name: threadgate}
  ports:
    - {name: http, port: 80, targetPort: http}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: threadgate
  labels: {app.kubernetes.io/name: threadgate}
spec:
  maxUnavailable: 1
  # No pod is ready while the database is down, and that must not block a node's drain.
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {app.kubernetes.io/name: threadgate}
