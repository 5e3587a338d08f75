# The whole loop, on a deployment in object storage. Make that once:
#   slaterank deploy model s3://shop/ranking --store redis://HOST
# The pods take up each new version, each rollback and each edit of policy.yaml by themselves.
# The Secret `slaterank` holds SLATERANK_API_KEY, SLATERANK_STORE (the redis:// URL with its password) and any AWS_ variables.
apiVersion: apps/v1
kind: StatefulSet # so that a pod finds its journal again, with the pages and events that it had not yet written
metadata: {name: slaterank}
spec:
  replicas: 2
  serviceName: slaterank-pods
  selector: {matchLabels: {app: slaterank}}
  template:
    metadata: {labels: {app: slaterank}}
    spec:
      terminationGracePeriodSeconds: 45 # the drain, and up to 30 s for the requests in flight
      securityContext: {fsGroup: 10001}
      containers:
        - name: slaterank
          image: slaterank # from examples/Dockerfile
          args: [s3://shop/ranking, --workers=2, --drain=10]
          envFrom: [{secretRef: {name: slaterank}}]
          ports: [{name: http, containerPort: 8000}]
          startupProbe: {httpGet: {path: /ready, port: http}, periodSeconds: 2, failureThreshold: 90}
          readinessProbe: {httpGet: {path: /ready, port: http}, periodSeconds: 2, failureThreshold: 2}
          livenessProbe: {httpGet: {path: /health, port: http}, periodSeconds: 10, timeoutSeconds: 5}
          resources: {requests: {cpu: "2", memory: 1Gi}, limits: {memory: 2Gi}}
          volumeMounts: [{name: journal, mountPath: /journal}]
  volumeClaimTemplates:
    - metadata: {name: journal}
      spec: {accessModes: [ReadWriteOnce], resources: {requests: {storage: 20Gi}}}
---
apiVersion: batch/v1
kind: CronJob
metadata: {name: slaterank-daily}
spec:
  schedule: 0 2 * * *
  timeZone: Etc/UTC # days end at midnight UTC
  concurrencyPolicy: Forbid
  jobTemplate:
    spec:
      activeDeadlineSeconds: 72000 # or a run that hangs would forbid all later ones
      backoffLimit: 2 # a run may be repeated after a kill
      podFailurePolicy: # a version that is held back, or a day that is set aside, needs a look and no retry
        rules: [{action: FailJob, onExitCodes: {operator: In, values: [3, 5]}}]
      template:
        spec:
          restartPolicy: Never
          containers:
            - name: daily
              image: slaterank-daily # from examples/Dockerfile
              args: [daily, s3://shop/ranking]
              envFrom: [{secretRef: {name: slaterank}}]
              resources: {requests: {cpu: "2", memory: 4Gi}}
---
apiVersion: batch/v1
kind: CronJob # it fails when the deployment needs a look, and alerts.yaml then fires
metadata: {name: slaterank-status}
spec:
  schedule: "*/15 * * * *"
  concurrencyPolicy: Replace
  jobTemplate:
    spec:
      backoffLimit: 0
      ttlSecondsAfterFinished: 900
      template:
        spec:
          restartPolicy: Never
          containers:
            - name: status
              image: slaterank-daily
              args: [status, s3://shop/ranking]
              envFrom: [{secretRef: {name: slaterank}}]
---
apiVersion: v1
kind: Service
metadata: {name: slaterank}
spec:
  selector: {app: slaterank}
  ports: [{port: 80, targetPort: http}]
---
apiVersion: v1
kind: Service # it gives each pod a name, for Prometheus
metadata: {name: slaterank-pods}
spec:
  clusterIP: None
  selector: {app: slaterank}
