# Made by `cargo xtask generate`.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  annotations:
    cgwarden.io/digest: sha256-48b0cbab37cd6406
  name: cgrouppolicies.cgwarden.io
spec:
  group: cgwarden.io
  names:
    kind: CgroupPolicy
    plural: cgrouppolicies
    shortNames:
    - cgp
    singular: cgrouppolicy
  scope: Cluster
  versions:
  - additionalPrinterColumns:
    - jsonPath: .spec.priority
      name: Priority
      type: integer
    - jsonPath: .spec.mode
      name: Mode
      type: string
    - jsonPath: .status.conditions[?(@.type=="Valid")].status
      name: Valid
      type: string
    - jsonPath: .status.nodes
      name: Nodes
      type: integer
    - jsonPath: .status.matchedPods
      name: Matched
      type: integer
    - jsonPath: .status.enforcedPods
      name: Enforced
      type: integer
    - jsonPath: .status.notMetPods
      name: Not-Met
      type: integer
    - jsonPath: .status.conditions[?(@.type=="Enforced")].reason
      name: Status
      type: string
    - jsonPath: .metadata.creationTimestamp
      name: Age
      type: date
    - jsonPath: .status.conditions[?(@.type=="Valid")].message
      name: Message
      priority: 1
      type: string
    name: v1alpha1
    schema:
      openAPIV3Schema:
        description: >-
          A CgroupPolicy gives pods cgroup settings, which cgwarden keeps in force on
          every node.
        properties:
          spec:
            description: Cgroup settings for the pods and containers that the selector matches.
            properties:
              allowAnnotations:
                description: >-
                  The files, such as `memory.high`, that selected pods may set with
                  `set.cgwarden.io/FILE` annotations.
                items:
                  type: string
                type: array
              allowOverrides:
                description: >-
                  Lets `CgroupOverride` objects raise limits of the selected containers for a
                  time.
                properties:
                  atMost:
                    description: The highest value, as a share of the runtime's limit, such as `200%`.
                    pattern: ^\s*(max|\+?[0-9.][0-9A-Za-z.+ -]*(%[a-z ]*)?)\s*$
                    x-kubernetes-int-or-string: true
                  files:
                    description: The limits that may be raised, such as `memory.max` and `cpu.max`.
                    items:
                      type: string
                    type: array
                  maxTTL:
                    description: >-
                      The longest that an override lasts, such as `4h`. Consecutive ones count
                      together.
                    x-kubernetes-int-or-string: true
                required:
                - files
                - atMost
                - maxTTL
                type: object
                x-kubernetes-preserve-unknown-fields: true
              boost:
                description: A higher CPU limit for each start of a selected container.
                properties:
                  cpu:
                    description: "The limit during the boost: a percentage of the runtime's limit, CPUs, or `max`."
                    pattern: ^\s*(max|\+?[0-9.][0-9A-Za-z.+ -]*(%[a-z ]*)?)\s*$
                    x-kubernetes-int-or-string: true
                  timeout:
                    description: The longest that a boost lasts. The default is `2m`, and the most is `15m`.
                    x-kubernetes-int-or-string: true
                  until:
                    description: >-
                      With Ready, the boost ends when the container passes its probes, or else at the
                      timeout. With Timeout, it lasts until the timeout.
                    enum:
                    - Ready
                    - Timeout
                    type: string
                required:
                - cpu
                type: object
                x-kubernetes-preserve-unknown-fields: true
              container:
                description: Settings for each selected container's cgroup.
                properties:
                  cpu:
                    description: CPU weight, bandwidth and burst.
                    properties:
                      burst:
                        description: "Unused time that may be saved up: a duration, CPUs, or a percentage of the runtime's limit."
                        pattern: ^\s*(max|\+?[0-9.][0-9A-Za-z.+ -]*(%[a-z ]*)?)\s*$
                        x-kubernetes-int-or-string: true
                      idle:
                        description: Run only when nothing else wants the CPU.
                        type: boolean
                      limit:
                        description: CPUs, such as `1500m`; a percentage of the runtime's limit; or `max`.
                        pattern: ^\s*(max|\+?[0-9.][0-9A-Za-z.+ -]*(%[a-z ]*)?)\s*$
                        x-kubernetes-int-or-string: true
                      period:
                        description: The length of a bandwidth period, from `1ms` to `1s`.
                        x-kubernetes-int-or-string: true
                      weight:
                        description: The share of CPU time under contention, from 1 to 10000.
                        maximum: 10000
                        minimum: 1
                        x-kubernetes-int-or-string: true
                    type: object
                    x-kubernetes-preserve-unknown-fields: true
                  cpuset:
                    description: The CPUs and memory nodes to run on.
                    properties:
                      cpus:
                        description: A list of CPUs, such as `0-3,8`.
                        x-kubernetes-int-or-string: true
                      mems:
                        description: A list of NUMA nodes.
                        x-kubernetes-int-or-string: true
                      override:
                        description: Use the lists as they are, instead of their intersection with what kubelet gave.
                        type: boolean
                    type: object
                    x-kubernetes-preserve-unknown-fields: true
                  hugetlb:
                    additionalProperties:
                      x-kubernetes-int-or-string: true
                    description: "Huge page limits by page size, such as `2MB: 64Mi`."
                    type: object
                  io:
                    description: Bandwidth and operation limits by disk.
                    items:
                      properties:
                        device:
                          description: >-
                            A device node, any path on a mounted disk, or `MAJ:MIN`. Each node finds the
                            whole disk.
                          type: string
                        rbps:
                          description: Bytes read a second.
                          pattern: ^\s*(max|\+?[0-9.][0-9A-Za-z.+ -]*(%[a-z ]*)?)\s*$
                          x-kubernetes-int-or-string: true
                        riops:
                          description: Reads a second.
                          pattern: ^\s*(max|\+?[0-9.][0-9A-Za-z.+ -]*(%[a-z ]*)?)\s*$
                          x-kubernetes-int-or-string: true
                        wbps:
                          description: Bytes written a second.
                          pattern: ^\s*(max|\+?[0-9.][0-9A-Za-z.+ -]*(%[a-z ]*)?)\s*$
                          x-kubernetes-int-or-string: true
                        wiops:
                          description: Writes a second.
                          pattern: ^\s*(max|\+?[0-9.][0-9A-Za-z.+ -]*(%[a-z ]*)?)\s*$
                          x-kubernetes-int-or-string: true
                      required:
                      - device
                      type: object
                      x-kubernetes-preserve-unknown-fields: true
                    type: array
                  memory:
                    description: Memory protection, throttling and limits.
                    properties:
                      high:
                        description: Above this, the cgroup is throttled and reclaimed from.
                        pattern: ^\s*(max|\+?[0-9.][0-9A-Za-z.+ -]*(%[a-z ]*)?)\s*$
                        x-kubernetes-int-or-string: true
                      low:
                        description: Memory that is reclaimed last.
                        pattern: ^\s*(max|\+?[0-9.][0-9A-Za-z.+ -]*(%[a-z ]*)?)\s*$
                        x-kubernetes-int-or-string: true
                      max:
                        description: Above this, the OOM killer runs.
                        pattern: ^\s*(max|\+?[0-9.][0-9A-Za-z.+ -]*(%[a-z ]*)?)\s*$
                        x-kubernetes-int-or-string: true
                      min:
                        description: >-
                          Memory that is never reclaimed. Each amount is a quantity, `max`, `80%`, `80%
                          of max`, `80% of request` or `80% of role`.
                        pattern: ^\s*(max|\+?[0-9.][0-9A-Za-z.+ -]*(%[a-z ]*)?)\s*$
                        x-kubernetes-int-or-string: true
                      oomGroup:
                        description: Whether an OOM kill takes every process of the cgroup.
                        type: boolean
                      swap:
                        description: Swap alone, not memory plus swap.
                        pattern: ^\s*(max|\+?[0-9.][0-9A-Za-z.+ -]*(%[a-z ]*)?)\s*$
                        x-kubernetes-int-or-string: true
                    type: object
                    x-kubernetes-preserve-unknown-fields: true
                  oomScoreAdj:
                    description: From -1000 to 1000. Set when a container is created, and not for pods.
                    maximum: 1000
                    minimum: -1000
                    type: integer
                  unified:
                    additionalProperties:
                      x-kubernetes-int-or-string: true
                    description: "Other cgroup v2 files by name, such as `pids.max: 512`."
                    type: object
                type: object
                x-kubernetes-preserve-unknown-fields: true
              failurePolicy:
                description: >-
                  Fail refuses to create a container whose settings cannot be met. Ignore lets it
                  start.
                enum:
                - Ignore
                - Fail
                type: string
              immutable:
                description: >-
                  Files, such as `cpuset.cpus`, that keep their value for a container's life. No
                  later policy or operator can change them.
                items:
                  type: string
                nullable: true
                type: array
              inject:
                description: Additions to new pods and containers.
                properties:
                  annotations:
                    additionalProperties:
                      type: string
                    description: Container annotations, as the runtime sees them.
                    type: object
                  env:
                    additionalProperties:
                      type: string
                    description: Environment variables. They replace the container's own of the same name.
                    type: object
                  podAnnotations:
                    additionalProperties:
                      type: string
                    description: Sandbox annotations, as the runtime sees them. Only behind the hook proxy.
                    type: object
                  podLabels:
                    additionalProperties:
                      type: string
                    description: Sandbox labels, as the runtime sees them. Only behind the hook proxy.
                    type: object
                type: object
                x-kubernetes-preserve-unknown-fields: true
              mode:
                default: Enforce
                description: Enforce writes the settings. Audit only reports what would change.
                enum:
                - Enforce
                - Audit
                nullable: true
                type: string
              onForeignWrite:
                description: >-
                  What happens when another process writes a file that the agent keeps for a
                  selected container. Repair puts the value back. Deny also has the kernel refuse
                  writes from pods and login sessions.
                enum:
                - Repair
                - Deny
                type: string
              onShrink:
                description: >-
                  Defer holds back a limit that is below what is in use. Force writes it, which
                  can kill.
                enum:
                - Defer
                - Force
                type: string
              onStall:
                description: >-
                  What happens to a `memory.high` that stalls its workload. Lift takes it away
                  until usage has fallen. Report keeps it.
                enum:
                - Lift
                - Report
                type: string
              pod:
                description: >-
                  Settings for each selected pod's own cgroup, less what kubelet resizes. No
                  percentages.
                properties:
                  cpu:
                    description: CPU weight, bandwidth and burst.
                    properties:
                      burst:
                        description: "Unused time that may be saved up: a duration, CPUs, or a percentage of the runtime's limit."
                        pattern: ^\s*(max|\+?[0-9.][0-9A-Za-z.+ -]*(%[a-z ]*)?)\s*$
                        x-kubernetes-int-or-string: true
                      idle:
                        description: Run only when nothing else wants the CPU.
                        type: boolean
                      limit:
                        description: CPUs, such as `1500m`; a percentage of the runtime's limit; or `max`.
                        pattern: ^\s*(max|\+?[0-9.][0-9A-Za-z.+ -]*(%[a-z ]*)?)\s*$
                        x-kubernetes-int-or-string: true
                      period:
                        description: The length of a bandwidth period, from `1ms` to `1s`.
                        x-kubernetes-int-or-string: true
                      weight:
                        description: The share of CPU time under contention, from 1 to 10000.
                        maximum: 10000
                        minimum: 1
                        x-kubernetes-int-or-string: true
                    type: object
                    x-kubernetes-preserve-unknown-fields: true
                  cpuset:
                    description: The CPUs and memory nodes to run on.
                    properties:
                      cpus:
                        description: A list of CPUs, such as `0-3,8`.
                        x-kubernetes-int-or-string: true
                      mems:
                        description: A list of NUMA nodes.
                        x-kubernetes-int-or-string: true
                      override:
                        description: Use the lists as they are, instead of their intersection with what kubelet gave.
                        type: boolean
                    type: object
                    x-kubernetes-preserve-unknown-fields: true
                  hugetlb:
                    additionalProperties:
                      x-kubernetes-int-or-string: true
                    description: "Huge page limits by page size, such as `2MB: 64Mi`."
                    type: object
                  io:
                    description: Bandwidth and operation limits by disk.
                    items:
                      properties:
                        device:
                          description: >-
                            A device node, any path on a mounted disk, or `MAJ:MIN`. Each node finds the
                            whole disk.
                          type: string
                        rbps:
                          description: Bytes read a second.
                          pattern: ^\s*(max|\+?[0-9.][0-9A-Za-z.+ -]*(%[a-z ]*)?)\s*$
                          x-kubernetes-int-or-string: true
                        riops:
                          description: Reads a second.
                          pattern: ^\s*(max|\+?[0-9.][0-9A-Za-z.+ -]*(%[a-z ]*)?)\s*$
                          x-kubernetes-int-or-string: true
                        wbps:
                          description: Bytes written a second.
                          pattern: ^\s*(max|\+?[0-9.][0-9A-Za-z.+ -]*(%[a-z ]*)?)\s*$
                          x-kubernetes-int-or-string: true
                        wiops:
                          description: Writes a second.
                          pattern: ^\s*(max|\+?[0-9.][0-9A-Za-z.+ -]*(%[a-z ]*)?)\s*$
                          x-kubernetes-int-or-string: true
                      required:
                      - device
                      type: object
                      x-kubernetes-preserve-unknown-fields: true
                    type: array
                  memory:
                    description: Memory protection, throttling and limits.
                    properties:
                      high:
                        description: Above this, the cgroup is throttled and reclaimed from.
                        pattern: ^\s*(max|\+?[0-9.][0-9A-Za-z.+ -]*(%[a-z ]*)?)\s*$
                        x-kubernetes-int-or-string: true
                      low:
                        description: Memory that is reclaimed last.
                        pattern: ^\s*(max|\+?[0-9.][0-9A-Za-z.+ -]*(%[a-z ]*)?)\s*$
                        x-kubernetes-int-or-string: true
                      max:
                        description: Above this, the OOM killer runs.
                        pattern: ^\s*(max|\+?[0-9.][0-9A-Za-z.+ -]*(%[a-z ]*)?)\s*$
                        x-kubernetes-int-or-string: true
                      min:
                        description: >-
                          Memory that is never reclaimed. Each amount is a quantity, `max`, `80%`, `80%
                          of max`, `80% of request` or `80% of role`.
                        pattern: ^\s*(max|\+?[0-9.][0-9A-Za-z.+ -]*(%[a-z ]*)?)\s*$
                        x-kubernetes-int-or-string: true
                      oomGroup:
                        description: Whether an OOM kill takes every process of the cgroup.
                        type: boolean
                      swap:
                        description: Swap alone, not memory plus swap.
                        pattern: ^\s*(max|\+?[0-9.][0-9A-Za-z.+ -]*(%[a-z ]*)?)\s*$
                        x-kubernetes-int-or-string: true
                    type: object
                    x-kubernetes-preserve-unknown-fields: true
                  oomScoreAdj:
                    description: From -1000 to 1000. Set when a container is created, and not for pods.
                    maximum: 1000
                    minimum: -1000
                    type: integer
                  unified:
                    additionalProperties:
                      x-kubernetes-int-or-string: true
                    description: "Other cgroup v2 files by name, such as `pids.max: 512`."
                    type: object
                type: object
                x-kubernetes-preserve-unknown-fields: true
              priority:
                default: 0
                description: >-
                  Where policies disagree, the higher priority wins, and then the name that sorts
                  last.
                format: int32
                type: integer
              selector:
                description: Which pods and containers the policy is for. `{}` selects all.
                nullable: false
                properties:
                  containers:
                    description: The container has one of these names. The `pod` section does not depend on this.
                    items:
                      type: string
                    nullable: true
                    type: array
                  kubeDirector:
                    description: >-
                      The pod is a member of a KubeDirector cluster, with this app and role if those
                      are given.
                    nullable: true
                    properties:
                      app:
                        description: The name of its `KubeDirectorApp`.
                        nullable: true
                        type: string
                      role:
                        description: The id of its role.
                        nullable: true
                        type: string
                    type: object
                    x-kubernetes-preserve-unknown-fields: true
                  matchExpressions:
                    description: The pod's labels meet all of these requirements.
                    items:
                      properties:
                        key:
                          description: The label's name.
                          type: string
                        operator:
                          description: How the label relates to the values.
                          enum:
                          - In
                          - NotIn
                          - Exists
                          - DoesNotExist
                          type: string
                        values:
                          description: Needed for `In` and `NotIn`, and not allowed otherwise.
                          items:
                            type: string
                          type: array
                      required:
                      - key
                      - operator
                      type: object
                      x-kubernetes-preserve-unknown-fields: true
                    nullable: true
                    type: array
                  matchLabels:
                    additionalProperties:
                      nullable: true
                      type: string
                    description: The pod has all of these labels.
                    nullable: true
                    type: object
                  namespaces:
                    description: The pod is in one of these namespaces.
                    items:
                      type: string
                    nullable: true
                    type: array
                  nodeLabels:
                    additionalProperties:
                      nullable: true
                      type: string
                    description: The node has all of these labels.
                    nullable: true
                    type: object
                  percent:
                    description: "A canary: only this share of the matching pods. A pod stays in as the share grows."
                    maximum: 100
                    minimum: 0
                    nullable: true
                    type: integer
                  qosClasses:
                    description: The pod has one of these classes.
                    items:
                      description: A pod's Kubernetes quality of service class.
                      enum:
                      - Guaranteed
                      - Burstable
                      - BestEffort
                      type: string
                    nullable: true
                    type: array
                  runtimeHandlers:
                    description: The pod runs under one of these handlers. "" is the default one.
                    items:
                      type: string
                    nullable: true
                    type: array
                type: object
                x-kubernetes-preserve-unknown-fields: true
              transitionRules:
                description: >-
                  Names of `PodTransitionRule` objects in each pod's namespace, which gate this
                  policy's changes to running pods.
                items:
                  type: string
                nullable: true
                type: array
              withPod:
                description: "Lets the pod follow its containers: its limits rise by what they gain, and it is idle if they all are."
                type: boolean
            required:
            - selector
            type: object
            x-kubernetes-preserve-unknown-fields: true
          status:
            description: >-
              How the policy fares in the whole cluster. Without the controller it only has
              the condition Valid.
            properties:
              auditedPods:
                description: The pods for which it is only audited.
                minimum: 0
                type: integer
              conditions:
                description: >-
                  Valid says whether the policy can be loaded, Matched whether it selects a pod,
                  and Enforced whether it is in force on all of those.
                items:
                  description: One aspect of a policy's status.
                  properties:
                    lastTransitionTime:
                      description: When the status of the condition last changed.
                      type: string
                    message:
                      description: The cause, in a sentence.
                      type: string
                    observedGeneration:
                      description: The generation of the policy that the condition is for.
                      type: integer
                    reason:
                      description: The cause, in one word.
                      type: string
                    status:
                      description: Whether the condition holds.
                      enum:
                      - "True"
                      - "False"
                      - Unknown
                      type: string
                    type:
                      description: One of Valid, Matched and Enforced.
                      type: string
                  required:
                  - type
                  - status
                  type: object
                type: array
                x-kubernetes-list-map-keys:
                - type
                x-kubernetes-list-type: map
              enforcedPods:
                description: >-
                  The pods on which each of its settings has its effect, or gives way to a higher
                  claim.
                minimum: 0
                type: integer
              examples:
                description: A few reasons why the policy is not in force everywhere.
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
              matchedPods:
                description: The running pods that the policy selects.
                minimum: 0
                type: integer
              nodes:
                description: The nodes on which the policy selects a pod.
                minimum: 0
                type: integer
              nodesWithoutReport:
                description: >-
                  The nodes that have no report, including those that the agent is not meant to
                  run on.
                minimum: 0
                type: integer
              notMetPods:
                description: >-
                  The pods on which one of its settings does not have its effect, or whose agent
                  is not live.
                minimum: 0
                type: integer
              observedGeneration:
                description: The generation that this status is for.
                type: integer
            type: object
        required:
        - spec
        type: object
        x-kubernetes-preserve-unknown-fields: true
    served: true
    storage: true
    subresources:
      status: {}
