apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: rolloutbudgets.cgwarden.io
spec:
  group: cgwarden.io
  scope: Namespaced
  names: {kind: RolloutBudget, plural: rolloutbudgets, singular: rolloutbudget}
  versions:
    - name: v1alpha1
      served: true
      storage: true
      additionalPrinterColumns:
        - {name: Pod, type: string, jsonPath: ".spec.holders[0].pod"}
        - {name: Node, type: string, jsonPath: ".spec.holders[0].node"}
        - {name: Age, type: date, jsonPath: .metadata.creationTimestamp}
      schema:
        openAPIV3Schema:
          description: >-
            The pods that are in a gated change under the PodTransitionRule of the same name.
            The agents make it for the first of them, and delete it after the last.
          type: object
          properties:
            spec:
              type: object
              properties:
                holders:
                  type: array
                  items:
                    type: object
                    required: [pod, uid, node]
                    properties:
                      pod: {type: string}
                      uid: {type: string}
                      node: {type: string}
