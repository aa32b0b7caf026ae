# Who may do what, for the teams in teams.yaml. Passwords and secrets never go in a manifest, so set
# them with commands.
kind: Settings
sessionLifetime: 3d
---
kind: IdentityProvider
name: corporate
issuer: https://id.example.com
clientId: allot
claims: {groups: teams}
---
kind: Role
name: on-call
description: Takes nodes out of service
permissionSets: [nodesMaintenanceAccess, workloadReadAccess]
---
kind: User
name: research-lead@example.com
sso: true
uid: 1042
---
kind: ServiceAccount
name: nightly
scope: department/research
---
- {kind: AccessRule, user: research-lead@example.com, role: department-administrator, scope: department/research}
- {kind: AccessRule, group: vision, role: ai-practitioner, scope: project/vision}
- {kind: AccessRule, serviceAccount: nightly, role: ai-practitioner, scope: project/vision}
- {kind: AccessRule, group: operations, role: on-call, scope: cluster/default}
