# Made by `cargo xtask generate`.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  annotations:
    cgwarden.io/digest: sha256-e2dd926ef568b8bc
  name: cgroupnodes.cgwarden.io
spec:
  group: cgwarden.io
  names:
    kind: CgroupNode
    plural: cgroupnodes
    shortNames:
    - cgn
    singular: cgroupnode
  scope: Cluster
  versions:
  - additionalPrinterColumns:
    - jsonPath: .status.version
      name: Version
      type: string
    - jsonPath: .status.mode
      name: Mode
      type: string
    - jsonPath: .status.observer
      name: Observer
      type: string
    - jsonPath: .metadata.creationTimestamp
      name: Age
      type: date
    - jsonPath: .status.lacks
      name: Lacks
      priority: 1
      type: string
    name: v1alpha1
    schema:
      openAPIV3Schema:
        description: A CgroupNode is the report of the agent on the node of the same name.
        properties:
          status:
            description: >-
              What the node's agent reports. It writes this only on a change, and at most
              every 10 seconds.
            properties:
              agentPodUID:
                description: The uid of the agent's pod, if it runs in one.
                type: string
              lacks:
                description: The features that this node lacks.
                items:
                  type: string
                type: array
              mode:
                description: One of enforce, audit, pause and restore.
                type: string
              observer:
                description: "How the agent sees writes: ebpf or inotify."
                type: string
              observers:
                description: How the agent sees each kind of kernel event, and why.
                items:
                  description: How the agent sees one kind of kernel event.
                  properties:
                    feature:
                      description: One of lifecycle, writes and oom.
                      type: string
                    mechanism:
                      description: One of tracepoint, fentry, kprobe, inotify and kmsg.
                      type: string
                    reason:
                      description: Why no better mechanism is used. The best one has no reason.
                      type: string
                  type: object
                type: array
              omittedPolicies:
                description: How many more policies match here.
                minimum: 0
                type: integer
              policies:
                description: The policies that match a pod here, sorted by name. At most 256 are listed.
                items:
                  description: >-
                    How one policy fares on one node. The matched pods that are in no other count
                    are still changing.
                  properties:
                    auditedPods:
                      description: The pods for which it is only audited.
                      minimum: 0
                      type: integer
                    enforcedPods:
                      description: >-
                        The pods on which each of its settings has its effect, or gives way to a higher
                        claim.
                      minimum: 0
                      type: integer
                    examples:
                      description: A few of the pods on which the policy is not met, or waits for transition rules.
                      items:
                        description: One reason why a policy is not in force somewhere.
                        properties:
                          node:
                            description: The node. A node's own report leaves it out.
                            type: string
                          pod:
                            description: The namespace, the pod and perhaps the container, with slashes between them.
                            type: string
                          reason:
                            description: What is wrong.
                            type: string
                        type: object
                      type: array
                    generation:
                      description: The generation of the policy that the counts are for.
                      type: integer
                    matchedPods:
                      description: The running pods that the policy selects.
                      minimum: 0
                      type: integer
                    name:
                      description: The policy's name.
                      type: string
                    notMetPods:
                      description: The pods on which one of its settings does not have its effect.
                      minimum: 0
                      type: integer
                    problem:
                      description: Why this generation of the policy is not loaded on this node, if it is not.
                      type: string
                    uid:
                      description: The uid of the policy. A policy from a file on the node has none.
                      type: string
                  type: object
                maxItems: 256
                type: array
              version:
                description: The agent's version.
                type: string
            type: object
        type: object
    served: true
    storage: true
