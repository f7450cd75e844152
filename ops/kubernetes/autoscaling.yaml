apiVersion: keda.sh/v1alpha1
kind: TriggerAuthentication
metadata:
  name: inferq
spec:
  secretTargetRef:
    - {parameter: address, name: inferq, key: address}
    - {parameter: username, name: inferq, key: username}
    - {parameter: password, name: inferq, key: password}
---
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  name: inferq-worker
spec:
  scaleTargetRef: {name: inferq-worker}
  minReplicaCount: 0
  maxReplicaCount: 8
  pollingInterval: 5
  cooldownPeriod: 600
  # Each class has two triggers. Pending entries are of no use: with no worker there are none.
  # - A stream's length is its waiting and running requests, since workers delete those that end.
  #   It sizes the fleet, and keeps it up while any request runs. It must name no consumerGroup.
  # - Lag is the one that KEDA's documentation names for waking a fleet from zero.
  triggers:
    - type: redis-streams
      authenticationRef: {name: inferq}
      metadata: {stream: "inferq:{default}:requests", streamLength: "32"}
    - type: redis-streams
      authenticationRef: {name: inferq}
      metadata: {stream: "inferq:{default}:requests", consumerGroup: workers, lagCount: "32", activationLagCount: "0"}
    - type: redis-streams
      authenticationRef: {name: inferq}
      metadata: {stream: "inferq:{default}:requests:high", streamLength: "32"}
    - type: redis-streams
      authenticationRef: {name: inferq}
      metadata: {stream: "inferq:{default}:requests:high", consumerGroup: workers, lagCount: "32", activationLagCount: "0"}
    - type: redis-streams
      authenticationRef: {name: inferq}
      metadata: {stream: "inferq:{default}:requests:low", streamLength: "32"}
    - type: redis-streams
      authenticationRef: {name: inferq}
      metadata: {stream: "inferq:{default}:requests:low", consumerGroup: workers, lagCount: "32", activationLagCount: "0"}
