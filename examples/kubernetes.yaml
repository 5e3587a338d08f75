# Every pod follows s3://shop/models/live, so a new model needs no new pods. Keep each day's export beside it:
#   to swap or to roll back:  slaterank export s3://shop/models/2026-03-01 --out s3://shop/models/live --int8
# The policy is a ConfigMap, whose changes the pods take up too:
#   kubectl create configmap slaterank-policy --from-file policy.yaml --dry-run=client -o yaml | kubectl apply -f -
# The Secret `slaterank` holds SLATERANK_API_KEY, SLATERANK_STORE (a redis:// URL) and any AWS_ variables.
apiVersion: apps/v1
kind: Deployment
metadata: {name: slaterank}
spec:
  replicas: 2
  selector: {matchLabels: {app: slaterank}}
  strategy: {rollingUpdate: {maxUnavailable: 0}}
  template:
    metadata: {labels: {app: slaterank}}
    spec:
      terminationGracePeriodSeconds: 45 # the drain, and up to 30 s for the requests in flight
      containers:
        - name: slaterank
          image: slaterank:0.3.0 # from examples/Dockerfile
          args:
            - s3://shop/models/live
            - --workers=2
            - --shortlist=12
            - --policy=/policy/policy.yaml
            - --explore=0.05
            - --log=s3://shop/served
            - --event-log=s3://shop/events
            - --drain=10
          envFrom: [{secretRef: {name: slaterank}}]
          ports: [{name: http, containerPort: 8000}]
          startupProbe: {httpGet: {path: /ready, port: http}, periodSeconds: 2, failureThreshold: 90}
          readinessProbe: {httpGet: {path: /ready, port: http}, periodSeconds: 2, failureThreshold: 2}
          livenessProbe: {httpGet: {path: /health, port: http}, periodSeconds: 10, timeoutSeconds: 5}
          resources: {requests: {cpu: "2", memory: 1Gi}, limits: {memory: 2Gi}}
          volumeMounts:
            - {name: policy, mountPath: /policy}
            - {name: scratch, mountPath: /tmp} # posted events wait here, and outlive a restart of the container
      volumes:
        - {name: policy, configMap: {name: slaterank-policy}}
        - {name: scratch, emptyDir: {}}
---
apiVersion: v1
kind: Service
metadata: {name: slaterank}
spec:
  selector: {app: slaterank}
  ports: [{port: 80, targetPort: http}]
