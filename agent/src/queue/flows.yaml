# The built-in flow schemas and priority levels.
apiVersion: flowcontrol.apiserver.k8s.io/v1
kind: FlowSchema
metadata: {name: repair}
spec:
  priorityLevelConfiguration: {name: repair}
  matchingPrecedence: 1000
  distinguisherMethod: {type: ByNamespace}
  rules:
    - subjects: [{kind: Group, group: {name: "cgwarden:repair"}}]
      resourceRules: [{verbs: ["*"], apiGroups: ["*"], resources: ["*"], namespaces: ["*"], clusterScope: true}]
---
apiVersion: flowcontrol.apiserver.k8s.io/v1
kind: PriorityLevelConfiguration
metadata: {name: repair}
spec:
  type: Limited
  limited: {nominalConcurrencyShares: 30, limitResponse: {type: Queue, queuing: {queues: 64, handSize: 8, queueLengthLimit: 50}}}
---
apiVersion: flowcontrol.apiserver.k8s.io/v1
kind: FlowSchema
metadata: {name: rollout}
spec:
  priorityLevelConfiguration: {name: rollout}
  matchingPrecedence: 1000
  distinguisherMethod: {type: ByNamespace}
  rules:
    - subjects: [{kind: Group, group: {name: "cgwarden:rollout"}}]
      resourceRules: [{verbs: ["*"], apiGroups: ["*"], resources: ["*"], namespaces: ["*"], clusterScope: true}]
---
apiVersion: flowcontrol.apiserver.k8s.io/v1
kind: PriorityLevelConfiguration
metadata: {name: rollout}
spec:
  type: Limited
  limited: {nominalConcurrencyShares: 20, limitResponse: {type: Queue, queuing: {queues: 64, handSize: 8, queueLengthLimit: 50}}}
---
apiVersion: flowcontrol.apiserver.k8s.io/v1
kind: FlowSchema
metadata: {name: admin}
spec:
  priorityLevelConfiguration: {name: admin}
  matchingPrecedence: 1000
  distinguisherMethod: {type: ByNamespace}
  rules:
    - subjects: [{kind: Group, group: {name: "cgwarden:admin"}}]
      resourceRules: [{verbs: ["*"], apiGroups: ["*"], resources: ["*"], namespaces: ["*"], clusterScope: true}]
---
apiVersion: flowcontrol.apiserver.k8s.io/v1
kind: PriorityLevelConfiguration
metadata: {name: admin}
spec:
  type: Limited
  limited: {nominalConcurrencyShares: 45, limitResponse: {type: Queue, queuing: {queues: 64, handSize: 8, queueLengthLimit: 50}}}
---
apiVersion: flowcontrol.apiserver.k8s.io/v1
kind: FlowSchema
metadata: {name: catch-all}
spec:
  priorityLevelConfiguration: {name: catch-all}
  matchingPrecedence: 10000
  distinguisherMethod: {type: ByUser}
  rules:
    - subjects: [{kind: Group, group: {name: "*"}}]
      resourceRules: [{verbs: ["*"], apiGroups: ["*"], resources: ["*"], namespaces: ["*"], clusterScope: true}]
---
apiVersion: flowcontrol.apiserver.k8s.io/v1
kind: PriorityLevelConfiguration
metadata: {name: catch-all}
spec:
  type: Limited
  limited: {nominalConcurrencyShares: 5, limitResponse: {type: Reject}}
---
apiVersion: flowcontrol.apiserver.k8s.io/v1
kind: PriorityLevelConfiguration
metadata: {name: exempt}
spec:
  type: Exempt
