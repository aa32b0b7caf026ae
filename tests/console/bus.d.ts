// The JSON form of the bus's messages. `UPDATE_TYPES=1 cargo test console::types` writes this file.
declare namespace Bus {
  interface Security { uidGidSource?: string; runAsUid?: number; runAsGid?: number; supplementalGroups?: string; runAsNonRoot?: boolean; capabilities?: string[]; readOnlyRootFilesystem?: boolean; allowPrivilegeEscalation?: boolean; seccompProfileType?: string; privileged?: boolean; hostNetwork?: boolean; hostIpc?: boolean; }
  interface EnvironmentVariable { name?: string; value?: string; secret?: KeyOf; configMap?: KeyOf; podFieldRef?: PodField; sealed?: boolean; exclude?: boolean; }
  interface KeyOf { name?: string; key?: string; }
  interface PodField { path?: string; }
  interface PullSecret { name?: string; }
  interface Port { container?: number; serviceType?: string; external?: number; exclude?: boolean; }
  interface Probes { readiness?: Probe; }
  interface Probe { initialDelaySeconds?: number; periodSeconds?: number; timeoutSeconds?: number; successThreshold?: number; failureThreshold?: number; handler?: ProbeHandler; }
  interface ProbeHandler { httpGet?: HttpGet; tcpSocket?: TcpSocket; }
  interface HttpGet { path?: string; port?: number; scheme?: string; }
  interface TcpSocket { port?: number; }
  interface NetworkAttachment { name?: string; interface?: string; }
  interface PosixUser { uid?: number; gid?: number; groups?: number[]; }
  interface Finding { code?: string; message?: string; remedy?: string; }
  interface PodStatus { readiness?: string; ports?: Port[]; gpuMemoryEnforcement?: string; notice?: Finding; idle?: boolean; freshStart?: string; addresses?: string[]; }
  interface Storage { hostPath?: HostPath[]; emptyDirVolume?: EmptyDir[]; nfs?: Nfs[]; git?: Git[]; s3?: S3[]; configMapVolume?: ConfigMapVolume[]; secretVolume?: SecretVolume[]; pvc?: Pvc[]; dataVolume?: DataVolume[]; }
  interface HostPath { name?: string; path?: string; mountPath?: string; readOnly?: boolean; exclude?: boolean; }
  interface EmptyDir { name?: string; path?: string; medium?: string; sizeLimit?: string; exclude?: boolean; }
  interface Nfs { name?: string; server?: string; path?: string; mountPath?: string; readOnly?: boolean; exclude?: boolean; }
  interface Git { name?: string; repository?: string; branch?: string; revision?: string; path?: string; passwordSecret?: string; secretKeyOfUser?: string; secretKeyOfPassword?: string; exclude?: boolean; }
  interface S3 { name?: string; bucket?: string; path?: string; url?: string; accessKeySecret?: string; secretKeyOfAccessKeyId?: string; secretKeyOfSecretKey?: string; exclude?: boolean; }
  interface ConfigMapVolume { name?: string; configMap?: string; mountPath?: string; subPath?: string; exclude?: boolean; }
  interface SecretVolume { name?: string; secret?: string; mountPath?: string; subPath?: string; exclude?: boolean; }
  interface Pvc { name?: string; path?: string; claimName?: string; existingPvc?: boolean; readOnly?: boolean; claimInfo?: ClaimInfo; exclude?: boolean; }
  interface ClaimInfo { storageClass?: string; size?: string; accessModes?: AccessModes; }
  interface AccessModes { readWriteOnce?: boolean; readOnlyMany?: boolean; readWriteMany?: boolean; }
  interface DataVolume { id?: string; mountPath?: string; exclude?: boolean; }
  interface Volume { storageClass?: string; fileSystem?: string; folder?: string; }
  interface Channel { type?: string; events?: string[]; warnSeconds?: number; url?: string; from?: string; to?: string[]; toCreator?: boolean; username?: string; }
  interface SetChannel { name?: string; scope?: string; description?: string; channel?: Channel; secret?: string; }
  interface Notice { id?: string; kind?: string; time?: string; position?: number; message?: string; cluster?: string; project?: string; workload?: string; workloadId?: number; user?: string; node?: string; gpu?: string; endsAt?: string; }
  interface Subject { id?: number; name?: string; scopeId?: number; sso?: boolean; disabled?: boolean; firstName?: string; lastName?: string; description?: string; uid?: number; gid?: number; supplementalGroups?: number[]; placeholder?: boolean; }
  interface ApplySubject { name?: string; scope?: string; sso?: boolean; disabled?: boolean; firstName?: string; lastName?: string; description?: string; uid?: number; gid?: number; supplementalGroups?: number[]; createOnly?: boolean; }
  interface UpdateSubject { name?: string; scope?: string; disabled?: boolean; firstName?: string; lastName?: string; description?: string; uid?: number; gid?: number; supplementalGroups?: number[]; clearIds?: boolean; stopWorkloads?: boolean; keepEndpoints?: boolean; }
  interface SetSecret { name?: string; hash?: string; }
  interface Claims { userId?: number; issuer?: string; subject?: string; groups?: string[]; firstName?: string; lastName?: string; uid?: number; gid?: number; supplementalGroups?: number[]; groupsClaim?: string; }
  interface CreateAccessKey { name?: string; hash?: string; validForSeconds?: number; }
  interface AccessKeyName { name?: string; user?: string; }
  interface AccessKey { id?: number; name?: string; userId?: number; hash?: string; expiresAt?: string; }
  interface Role { id?: number; name?: string; description?: string; permissionSets?: string[]; disabled?: boolean; }
  interface ApplyRole { name?: string; description?: string; permissionSets?: string[]; disabled?: boolean; createOnly?: boolean; }
  interface UpdateRole { name?: string; description?: string; permissionSets?: string[]; disabled?: boolean; }
  interface AccessRule { id?: number; subjectId?: number; group?: string; predefinedRole?: string; roleId?: number; scopeId?: number; }
  interface ApplyAccessRule { user?: string; group?: string; serviceAccount?: string; role?: string; scope?: string; }
  interface IdentityProviderSettings { name?: string; issuer?: string; clientId?: string; scopes?: string[]; parameters?: Record<string, string>; claims?: ClaimNames; trustUnverifiedEmail?: boolean; }
  interface ClaimNames { email?: string; groups?: string; uid?: string; gid?: string; supplementalGroups?: string; firstName?: string; lastName?: string; }
  interface IdentityProvider { id?: number; settings?: IdentityProviderSettings; forgetsSubjects?: boolean; }
  interface Sealed { sender?: string; data?: string; recipient?: string; }
  interface SetProviderSecret { name?: string; secret?: Sealed; }
  interface AccountSettings { restrictToCreator?: boolean; tokenLifetime?: string; sessionLifetime?: string; longestAccessKey?: string; }
  interface CreateJoinToken { hash?: string; validForSeconds?: number; uses?: number; labels?: Record<string, string>; }
  interface JoinToken { id?: number; clusterId?: number; hash?: string; expiresAt?: string; uses?: number; labels?: Record<string, string>; creatorId?: number; }
  interface Export { what?: string; format?: string; rows?: number; }
  interface Origin { address?: string; httpMethod?: string; url?: string; }
  interface ExposedUrl { container?: number; authorizedUsers?: string[]; authorizedGroups?: string[]; toolType?: string; toolName?: string; exclude?: boolean; }
  interface ServingPort { container?: number; protocol?: string; authorizationType?: string; authorizedUsers?: string[]; authorizedGroups?: string[]; }
  interface ServingConfiguration { initializationTimeoutSeconds?: number; requestTimeoutSeconds?: number; }
  interface Autoscaling { minReplicas?: number; maxReplicas?: number; initialReplicas?: number; activationReplicas?: number; metric?: string; metricThreshold?: number; metricThresholdPercentage?: number; concurrencyHardLimit?: number; scaleDownDelaySeconds?: number; scaleToZeroRetentionSeconds?: number; }
  interface LoadReport { gateway?: string; loads?: Load[]; }
  interface Load { workloadId?: number; requests?: number; failures?: number; open?: number; openMicroseconds?: number; latencyMicroseconds?: number; latencies?: Record<string, number>; }
  interface WorkloadSpec { command?: string[] | string; args?: string[] | string; image?: string; workingDir?: string; compute?: Compute; nodeAffinityRequired?: NodeAffinity; nodeType?: string; tolerations?: Toleration[]; imagePullPolicy?: string; security?: Security; storage?: Storage; ports?: Port[]; probes?: Probes; createHomeDir?: boolean; environmentVariables?: EnvironmentVariable[]; imagePullSecrets?: PullSecret[]; priorityClass?: string; preemptibility?: string; nodePools?: string[]; annotations?: NamedValue[]; labels?: NamedValue[]; backoffLimit?: number; terminationGracePeriodSeconds?: number; category?: string; restartPolicy?: string; terminateAfterPreemption?: boolean; autoDeletionTimeAfterCompletionSeconds?: number; timeLimitSeconds?: number; after?: string[]; exposedUrls?: ExposedUrl[]; distributedFramework?: string; numWorkers?: number; minReplicas?: number; maxReplicas?: number; cleanPodPolicy?: string; slotsPerWorker?: number; completions?: number; parallelism?: number; autoscaling?: Autoscaling; servingPort?: ServingPort; servingConfiguration?: ServingConfiguration; stdin?: boolean; tty?: boolean; upload?: Upload; }
  interface Upload { sha256?: string; parts?: number; }
  interface NamedValue { name?: string; value?: string; exclude?: boolean; }
  interface Compute { gpuDevicesRequest?: number; gpuRequestType?: string; gpuPortionRequest?: number; gpuPortionLimit?: number; gpuMemoryRequest?: string; gpuMemoryLimit?: string; cpuCoreRequest?: number; cpuCoreLimit?: number; cpuMemoryRequest?: string; cpuMemoryLimit?: string; extendedResources?: ExtendedResource[]; largeShmRequest?: boolean; migProfile?: string; }
  interface ExtendedResource { resource?: string; quantity?: string; exclude?: boolean; }
  interface NodeAffinity { nodeSelectorTerms?: NodeSelectorTerm[]; }
  interface NodeSelectorTerm { matchExpressions?: MatchExpression[]; }
  interface MatchExpression { key?: string; operator?: string; values?: string[]; }
  interface Toleration { name?: string; key?: string; operator?: string; value?: string; effect?: string; exclude?: boolean; }
  interface Needs { priority?: number; preemptible?: boolean; poolIds?: number[]; worker?: PodNeeds; master?: PodNeeds; leader?: PodNeeds; workersPerReplica?: number; minReplicas?: number; maxReplicas?: number; requiredLevel?: string; preferredLevel?: string; }
  interface PodNeeds { gpuDevices?: number; gpuPortion?: number; gpuMemoryBytes?: number; cpuMillicores?: number; memoryBytes?: number; extendedResources?: Record<string, number>; affinity?: NodeSelectorTerm[]; tolerations?: Toleration[]; features?: string[]; privileges?: string[]; networks?: NetworkAttachment[]; migProfile?: string; fileSystems?: string[]; }
  interface PodRun { workloadId?: number; index?: number; attempt?: number; }
  interface Lineage { clusterId?: number; departmentId?: number; projectId?: number; }
  interface Quota { rank?: string; gpu?: Allowance; cpu?: Allowance; memory?: MemoryAllowance; }
  interface Allowance { deserved?: number; limit?: number; overQuotaWeight?: number; }
  interface MemoryAllowance { deserved?: string; limit?: string; overQuotaWeight?: number; }
  interface ClusterSettings { keepFinishedFor?: string; keepFinishedAtMost?: number; nodeNotReadyAfter?: string; nodeLostAfter?: string; overPromise?: string; limitRange?: LimitRange; kinds?: Record<string, KindDefaults>; }
  interface LimitRange { cpuDefaultRequestGpuFactor?: number; memoryDefaultRequestGpuFactor?: string; cpuDefaultLimitGpuFactor?: number; memoryDefaultLimitGpuFactor?: string; cpuDefaultRequestCpuLimitFactorNoGpu?: number; memoryDefaultRequestMemoryLimitFactorNoGpu?: number; }
  interface KindDefaults { priority?: string; category?: string; }
  interface SchedulingRules { training?: SchedulingRule; workspace?: SchedulingRule; preemptibleWorkspace?: SchedulingRule; inference?: SchedulingRule; }
  interface SchedulingRule { timeLimit?: string; idleGpuLimit?: string; nodeTypes?: string[]; }
  interface Cluster { id?: number; name?: string; settings?: ClusterSettings; }
  interface Department { id?: number; name?: string; clusterId?: number; quota?: Record<string, Quota>; schedulingRules?: SchedulingRules; }
  interface Project { id?: number; name?: string; clusterId?: number; departmentId?: number; quota?: Record<string, Quota>; defaultPoolIds?: number[]; allow?: string[]; schedulingRules?: SchedulingRules; }
  interface Topology { id?: number; name?: string; clusterId?: number; levels?: string[]; }
  interface NodePool { id?: number; clusterId?: number; topologyId?: number; settings?: NodePoolSettings; }
  interface NodePoolSettings { name?: string; label?: Label; placement?: Strategies; topology?: string; minRuntime?: string; reserveAfter?: string; consolidation?: boolean; numaAware?: boolean; timeBasedFairshare?: TimeBasedFairshare; timeSlicing?: string; swap?: Swap; cooperativeLimits?: boolean; leaseTime?: string; planTime?: string; }
  interface Label { key?: string; value?: string; }
  interface Strategies { gpu?: string; device?: string; cpu?: string; }
  interface TimeBasedFairshare { k?: number; window?: string; halfLife?: string; }
  interface Swap { cpuMemory?: string; reservedGpuMemory?: string; }
  interface Taint { key?: string; value?: string; effect?: string; }
  interface Inventory { gpus?: Gpu[]; cpuMillicores?: number; memoryBytes?: number; extendedResources?: Record<string, number>; labels?: Record<string, string>; features?: string[]; simulated?: boolean; allow?: string[]; networks?: string[]; gpuMemoryEnforcement?: string; imexChannels?: number; findings?: Finding[]; gpusUnknown?: boolean; sharesUser?: boolean; takesNoWork?: boolean; storageClasses?: Record<string, string>; address?: string; lacks?: Finding[]; otherAddresses?: string[]; trustedUsers?: string[]; refusesUntrusted?: boolean; }
  interface Gpu { uuid?: string; number?: number; model?: string; memoryBytes?: number; numaNode?: number; linkGroup?: number; pcieGroup?: number; migProfile?: string; onlyByProfile?: boolean; withheld?: Withholding; }
  interface Withholding { condition?: string; message?: string; }
  interface Asset { id?: number; type?: string; name?: string; scopeId?: number; ownerId?: number; description?: string; sealed?: Sealed; spec?: WorkloadSpec; credentialType?: string; keys?: string[]; data?: Record<string, string>; volume?: Volume; settings?: PolicySetting[]; imposedAssetIds?: number[]; channel?: Channel; }
  interface Values { values?: Record<string, string>; }
  interface PolicySetting { section?: string; field?: string; item?: string; attribute?: string; keyword?: string; value?: unknown; }
  interface ApplyAsset { type?: string; name?: string; scope?: string; description?: string; spec?: WorkloadSpec; data?: Record<string, string>; storageClass?: string; node?: string; createOnly?: boolean; }
  interface SetCredential { name?: string; scope?: string; description?: string; type?: string; values?: Record<string, string>; update?: boolean; remove?: string[]; }
  interface ApplyPolicy { scope?: string; workloadKind?: string; defaults?: unknown; rules?: unknown; imposedAssets?: string[]; }
  interface AssetName { type?: string; name?: string; scope?: string; }
  interface PodSecrets { environment?: Record<string, string>; credentials?: Record<string, Values>; configMaps?: Record<string, Values>; upload?: string; }
  interface AssetView { id: number; type: string; name: string; scope: string | null; description: string; spec: WorkloadSpec | null; credentialType: string; keys: string[]; data: Record<string, string>; volume: Volume | null; nodes: string[]; createdBy: string; createdAt: string; updatedAt: string; lineage: Lineage | null; channel: Channel | null; version: number; }
  interface PolicyView { id: number | null; scope: string; workloadKind: string; defaults: unknown; rules: unknown; imposedAssets: string[]; settings: SettingView[]; createdBy: string | null; updatedAt: string | null; lineage: Lineage | null; version: number; }
  interface SettingView { section: string; field: string; rule: string; value: unknown; source: string; }
  interface PodFiles { folder?: string; fileSystem?: string; kind?: string; previous?: PlacedRun; previousNode?: string; waitSeconds?: number; }
  interface PlacedRun { run?: PodRun; placedAt?: string; }
  interface StoredFiles { folder?: string; volume?: Volume; workingDir?: string; user?: PosixUser; userName?: string; }
  interface GetRetention { runs?: PlacedRun[]; }
  interface Retention { runs?: RunRetention[]; canRecordDeletions?: boolean; }
  interface RunRetention { isLive?: boolean; isNeeded?: boolean; isSuperseded?: boolean; }
  interface ResultsDeleted { run?: PodRun; placedAt?: string; output?: boolean; files?: boolean; bytes?: number; reason?: string; }
  interface VolumeOpened { volumeId?: number; toWrite?: boolean; }
  interface Command { id?: string; cluster?: string; actions?: Action[]; expectedVersions?: Record<string, number>; }
  interface Action { applyCluster?: ApplyCluster; applyDepartment?: ApplyDepartment; deleteDepartment?: Named; applyProject?: ApplyProject; deleteProject?: Named; updateQuota?: UpdateQuota; applyNodePool?: NodePoolSettings; deleteNodePool?: Named; applyTopology?: ApplyTopology; deleteTopology?: Named; deleteCluster?: Named; applySettings?: AccountSettings; updateSettings?: AccountSettings; allowInProject?: AllowInProject; raiseLogVersion?: LogVersion; enrollNode?: EnrollNode; deleteNode?: Named; cordonNode?: Named; uncordonNode?: Named; drainNode?: Named; labelNode?: LabelNode; taintNode?: TaintNode; createJoinToken?: CreateJoinToken; deleteJoinToken?: Named; submitWorkload?: SubmitWorkload; suspendWorkload?: WorkloadName; resumeWorkload?: WorkloadName; deleteWorkload?: WorkloadName; updateWorkload?: UpdateWorkload; createLogin?: CreateLogin; signOut?: SignOut; recordExport?: Export; reportNode?: Inventory; reportPod?: PodReport; reportDeletion?: ResultsDeleted; markNode?: MarkNode; expire?: Expire; scaleWorkload?: Scale; applyUser?: ApplySubject; updateUser?: UpdateSubject; deleteUser?: Named; resetPassword?: SetSecret; applyServiceAccount?: ApplySubject; updateServiceAccount?: UpdateSubject; deleteServiceAccount?: Named; rotateSecret?: SetSecret; createAccessKey?: CreateAccessKey; deleteAccessKey?: AccessKeyName; applyRole?: ApplyRole; updateRole?: UpdateRole; deleteRole?: Named; applyAccessRule?: ApplyAccessRule; deleteAccessRule?: Named; applyIdentityProvider?: IdentityProviderSettings; setProviderSecret?: SetProviderSecret; deleteIdentityProvider?: Named; applyAsset?: ApplyAsset; setCredential?: SetCredential; applyPolicy?: ApplyPolicy; deleteAsset?: AssetName; setChannel?: SetChannel; }
  interface Named { name?: string; }
  interface LogVersion { version?: number; }
  interface WorkloadName { project?: string; name?: string; }
  interface ApplyCluster { name?: string; settings?: ClusterSettings; createOnly?: boolean; }
  interface ApplyDepartment { name?: string; quota?: Record<string, Quota>; createOnly?: boolean; schedulingRules?: SchedulingRules; }
  interface ApplyProject { name?: string; department?: string; quota?: Record<string, Quota>; defaultNodePools?: string[]; createOnly?: boolean; allow?: string[]; schedulingRules?: SchedulingRules; }
  interface AllowInProject { name?: string; add?: string[]; remove?: string[]; }
  interface UpdateQuota { type?: string; name?: string; nodePool?: string; quota?: Quota; }
  interface ApplyTopology { name?: string; levels?: string[]; }
  interface EnrollNode { name?: string; login?: string; }
  interface LabelNode { name?: string; set?: Record<string, string>; remove?: string[]; }
  interface TaintNode { name?: string; set?: Taint[]; remove?: string[]; }
  interface SubmitWorkload { kind?: string; name?: string; project?: string; spec?: WorkloadSpec; masterSpec?: WorkloadSpec; leaderSpec?: WorkloadSpec; ifAbsent?: boolean; template?: string; environment?: string; computeResource?: string; dataSources?: string[]; sourceKind?: string; masterNoPvcs?: boolean; workerOverrides?: WorkerOverrides; }
  interface WorkerOverrides { command?: string[] | string; args?: string[] | string; image?: string; gpuDevicesRequest?: number; }
  interface UpdateWorkload { project?: string; name?: string; spec?: WorkloadSpec; }
  interface Scale { workloadId?: number; replicas?: number; why?: string; }
  interface SignOut { }
  interface CreateLogin { login?: string; validForSeconds?: number; }
  interface PodReport { run?: PodRun; started?: boolean; end?: PodEnd; status?: PodStatus; placedAt?: string; }
  interface PodEnd { cause?: string; exitCode?: number; message?: string; code?: string; }
  interface MarkNode { nodeId?: number; liveness?: string; }
  interface Expire { }
  interface Reply { position?: number; results?: ActionResult[]; refusal?: Refusal; }
  interface ActionResult { kind?: string; name?: string; id?: number; result?: string; spec?: WorkloadSpec; notes?: string[]; masterSpec?: WorkloadSpec; leaderSpec?: WorkloadSpec; placed?: PlacedAtOnce; }
  interface PlacedAtOnce { node?: string; simulated?: boolean; }
  interface Refusal { code?: string; message?: string; action?: number; field?: string; violations?: Violation[]; }
  interface Violation { field?: string; value?: string; rule?: string; source?: string; message?: string; }
  interface SignIn { login?: string; proof?: Proof; }
  interface Proof { password?: PasswordProof; client?: ClientProof; sso?: SsoProof; join?: JoinProof; }
  interface PasswordProof { user?: string; password?: string; newPassword?: string; }
  interface ClientProof { clientId?: string; clientSecret?: string; }
  interface SsoProof { code?: string; verifier?: string; }
  interface JoinProof { token?: string; name?: string; }
  interface BeginSso { verifier?: string; state?: string; }
  interface RenewCredentials { login?: string; time?: string; signature?: string; bearer?: boolean; }
  interface Knock { signIn?: SignIn; beginSso?: BeginSso; renew?: RenewCredentials; origin?: Origin; redirectUrl?: string; }
  interface Credentials { jwt?: string; expiresAt?: string; refusal?: Refusal; bus?: string[]; authorizationUrl?: string; ca?: string; }
  interface Passage { purpose?: string; program?: string; ports?: number[]; }
  interface Connect { project?: string; name?: string; pod?: number; passage?: Passage; run?: PodRun; workloadId?: number; attempt?: number; volume?: string; }
  interface Tunnel { id?: string; login?: string; nodeLogin?: string; run?: PodRun; placedAt?: string; passage?: Passage; stdin?: boolean; tty?: boolean; files?: StoredFiles; grantedFor?: Connect; }
  interface TunnelReply { refusal?: Refusal; }
  interface Segment { offset?: number; data?: string; received?: number; closed?: boolean; refusal?: Refusal; }
  interface Open { port?: number; command?: string[]; attach?: boolean; fromStart?: boolean; terminal?: Terminal; path?: string; name?: string; limitBytes?: number; }
  interface Terminal { rows?: number; columns?: number; name?: string; }
  interface Chunk { data?: string; errors?: string; inputEnded?: boolean; resized?: Terminal; exitCode?: number; }
  interface Visit { workloadId?: number; project?: string; name?: string; port?: number; login?: string; }
  interface Site { workloadId?: number; port?: number; }
  interface GetRoute { site?: Site; known?: Route; }
  interface Route { runs?: PodRun[]; protocol?: string; requestTimeoutSeconds?: number; concurrencyHardLimit?: number; closed?: Refusal; }
  interface UploadPart { project?: string; sha256?: string; part?: number; data?: string; }
  interface ReadUpload { run?: PodRun; part?: number; }
  interface WorkloadLink { url?: string; }
  interface Commit { minVersion?: number; position?: number; epoch?: number; time?: string; previousHash?: string; events?: Event[]; receipts?: Receipt[]; forgetBefore?: string; }
  interface Receipt { commandId?: string; login?: string; digest?: string; reply?: Reply; actorId?: number; }
  interface Event { id?: number; commandId?: string; actor?: Actor; change?: Change; origin?: Origin; traceParent?: string; }
  interface Actor { type?: string; id?: number; }
  interface Change { logStarted?: LogStarted; writerElected?: WriterElected; commandRefused?: CommandRefused; refusalsSummarised?: RefusalsSummarised; exported?: Export; settingsUpdated?: AccountSettings; logRestored?: LogRestored; logVersionRaised?: LogVersion; loginCreated?: Login; loginEnded?: LoginEnded; signedIn?: Login; signedOut?: LoginEnded; sessionRenewed?: SessionRenewed; signInFailed?: SignInFailed; signInFailuresSummarised?: SignInFailuresSummarised; clusterCreated?: Cluster; clusterUpdated?: Cluster; departmentCreated?: Department; departmentUpdated?: Department; departmentDeleted?: Id; projectCreated?: Project; projectUpdated?: Project; projectDeleted?: Id; nodePoolCreated?: NodePool; nodePoolUpdated?: NodePool; nodePoolDeleted?: Id; topologyCreated?: Topology; topologyUpdated?: Topology; topologyDeleted?: Id; clusterDeleted?: Id; nodeEnrolled?: NodeEnrolled; nodeInventoried?: NodeInventoried; nodeReady?: Id; nodeNotReady?: Id; nodeCordoned?: Id; nodeUncordoned?: Id; nodeLabelled?: NodeLabelled; nodeTainted?: NodeTainted; nodeMoved?: NodeMoved; nodeDeleted?: Id; joinTokenCreated?: JoinToken; joinTokenUsed?: Id; joinTokenDeleted?: Id; gpuWithheld?: GpuChange; gpuRestored?: GpuChange; workloadSubmitted?: WorkloadSubmitted; workloadPlaced?: Placement; workloadGrown?: Placement; podStarted?: PodRun; podEnded?: PodEnded; workloadEvicted?: Eviction; workloadShrunk?: Eviction; workloadRetried?: Failure; workloadFailed?: Failure; workloadCompleted?: Id; workloadSuspended?: Id; workloadResumed?: Id; workloadDeleting?: Id; workloadDeleted?: Id; workloadRetired?: Id; podUpdated?: PodUpdated; limitReached?: LimitReached; workloadReleased?: Id; memberAdded?: MemberAdded; workloadUpdated?: WorkloadSubmitted; workloadScaled?: Scale; podEntered?: PodEntered; resultsDeleted?: ResultsDeleted; roomHeld?: RoomHeld; roomReleased?: Id; nodesReserved?: Reservation; reservationEnded?: Id; userCreated?: Subject; userUpdated?: Subject; userDeleted?: Id; passwordReset?: SecretSet; passwordSet?: SecretSet; claimsChanged?: Claims; serviceAccountCreated?: Subject; serviceAccountUpdated?: Subject; serviceAccountDeleted?: Id; secretRotated?: SecretSet; accessKeyCreated?: AccessKey; accessKeyDeleted?: Id; roleCreated?: Role; roleUpdated?: Role; roleDeleted?: Id; accessRuleCreated?: AccessRule; accessRuleDeleted?: Id; identityProviderCreated?: IdentityProvider; identityProviderUpdated?: IdentityProvider; providerSecretSet?: ProviderSecretSet; identityProviderDeleted?: Id; assetCreated?: Asset; assetUpdated?: Asset; assetDeleted?: Entity; resealed?: Resealed; volumeOpened?: VolumeOpened; }
  interface Id { id?: number; }
  interface Entity { type?: string; id?: number; }
  interface Resealed { entity?: Entity; sealed?: Sealed; login?: string; }
  interface LogStarted { incarnation?: number; version?: number; }
  interface LogRestored { incarnation?: number; position?: number; time?: string; backupPosition?: number; lostPosition?: number; }
  interface WriterElected { name?: string; sealingKey?: string; }
  interface CommandRefused { action?: string; entityType?: string; entityName?: string; project?: string; refusal?: Refusal; cluster?: string; scopeId?: number; role?: string; scope?: string; login?: string; }
  interface RefusalsSummarised { count?: number; since?: string; }
  interface Login { login?: string; actor?: Actor; expiresAt?: string; method?: string; accessKeyId?: number; parent?: string; address?: string; refreshToken?: Sealed; }
  interface LoginEnded { login?: string; actor?: Actor; }
  interface SessionRenewed { login?: string; actor?: Actor; refreshToken?: Sealed; }
  interface SignInFailed { method?: string; target?: Actor; reason?: string; }
  interface SignInFailuresSummarised { count?: number; since?: string; targets?: Record<string, number>; addresses?: Record<string, number>; }
  interface SecretSet { subjectId?: number; hash?: string; expiresAt?: string; }
  interface ProviderSecretSet { id?: number; secret?: Sealed; }
  interface NodeEnrolled { id?: number; name?: string; clusterId?: number; poolId?: number; }
  interface NodeInventoried { nodeId?: number; inventory?: Inventory; }
  interface GpuChange { nodeId?: number; uuid?: string; withheld?: Withholding; }
  interface NodeLabelled { nodeId?: number; labels?: Record<string, string>; }
  interface NodeTainted { nodeId?: number; taints?: Taint[]; }
  interface NodeMoved { nodeId?: number; poolId?: number; }
  interface WorkloadSubmitted { id?: number; name?: string; projectId?: number; kind?: string; spec?: WorkloadSpec; masterSpec?: WorkloadSpec; leaderSpec?: WorkloadSpec; needs?: Needs; user?: PosixUser; allowed?: string[]; sealed?: Sealed; references?: Reference[]; timeLimitSeconds?: number; idleGpuLimitSeconds?: number; sourceKind?: string; fingerprint?: string; awaited?: Record<string, number>; isSet?: boolean; revision?: number; }
  interface MemberAdded { id?: number; setId?: number; number?: number; }
  interface PodEntered { run?: PodRun; passage?: Passage; }
  interface Reference { type?: string; name?: string; id?: number; volume?: Volume; }
  interface LimitReached { workloadId?: number; limit?: string; }
  interface Placement { workloadId?: number; poolId?: number; attempt?: number; pods?: PodPlacement[]; topologyLevel?: string; }
  interface PodPlacement { index?: number; nodeId?: number; gpus?: number[]; gpuCharge?: number; guestOf?: number; imexChannel?: number; }
  interface PodUpdated { run?: PodRun; status?: PodStatus; }
  interface PodEnded { run?: PodRun; end?: PodEnd; }
  interface Eviction { workloadId?: number; rule?: string; forWorkloadId?: number; nodeId?: number; pods?: number[]; excess?: Excess; replaceWithinSeconds?: number; }
  interface Excess { queueId?: number; resource?: string; held?: number; bound?: number; }
  interface Failure { workloadId?: number; pod?: number; end?: PodEnd; reason?: Finding; pauseMs?: number; }
  interface RoomHeld { placement?: Placement; evicts?: boolean; }
  interface Reservation { workloadId?: number; poolId?: number; nodeIds?: number[]; }
  interface Generation { incarnation?: number; number?: number; }
  interface Assignment { run?: PodRun; workload?: string; project?: string; gpus?: GpuShare[]; spec?: WorkloadSpec; needs?: PodNeeds; limits?: PodLimits; user?: PosixUser; graceSeconds?: number; stop?: boolean; started?: boolean; node?: string; placedAt?: string; allowed?: string[]; numaAware?: boolean; imexChannel?: number; volumes?: Record<string, Volume>; idleGpuLimitSeconds?: number; podNumber?: number; memberNumber?: number; servedPorts?: number[]; awaitsPort?: boolean; drainSeconds?: number; gang?: Gang; traceParent?: string; sharing?: Sharing; priority?: number; files?: PodFiles; creator?: string; creatorUid?: number; }
  interface GetNetworkMap { knownDigest?: string; }
  interface NetworkMap { digest?: string; nodeAddresses?: string[]; projects?: ProjectAddresses[]; }
  interface ProjectAddresses { project?: string; addresses?: string[]; }
  interface Sharing { leases?: LeaseTerms; swap?: SwapTerms; }
  interface LeaseTerms { leaseMs?: number; planMs?: number; fair?: boolean; }
  interface SwapTerms { hostBytes?: number; reservedGpuBytes?: number; }
  interface Gang { framework?: string; first?: number; leastPods?: number; mostPods?: number; hasHead?: boolean; slots?: number; seed?: number; network?: string; nodes?: Record<string, string>; onlyWaits?: boolean; }
  interface GpuShare { uuid?: string; requestBytes?: number; limitBytes?: number; }
  interface PodLimits { cpuMillicores?: number; memoryBytes?: number; }
  interface Placements { generation?: Generation; previousNumber?: number; changed?: Assignment[]; removed?: PodRun[]; }
  interface Heartbeat { pid?: number; version?: string; }
  interface HeartbeatReply { generation?: Generation; refusal?: Refusal; reportRevision?: number; intervalMs?: number; }
  interface OutputRequest { run?: PodRun; offset?: number; wait?: boolean; placedAt?: string; tail?: number; project?: string; workload?: string; }
  interface Output { run?: PodRun; offset?: number; data?: string; complete?: boolean; refusal?: Refusal; skippedBytes?: number; missing?: string; }
  interface WorkloadView { id: number; name: string; project: string; kind: string; phase: string; reason: Reason | null; preemptions: number; retries: number; exitCode: number | null; url: string | null; spec: WorkloadSpec | null; masterSpec: WorkloadSpec | null; leaderSpec: WorkloadSpec | null; pods: PodView[]; nodePool: string | null; topologyLevel: string | null; gpusRequested: number; gpusHeld: number; simulated: boolean; createdBy: string; submittedAt: string; firstStartedAt: string | null; finishedAt: string | null; waitedSeconds: number; placeInQueue: number | null; lastEviction: EvictionView | null; sourceKind: string | null; timeLimitSeconds: number | null; idleGpuLimitSeconds: number | null; urls: Record<string, string>; members: Tally | null; traffic: Traffic | null; estimatedStartAt: string | null; department: string; lineage: Lineage | null; freshStart: string | null; }
  interface Tally { wanted: number; waiting: number; running: number; completed: number; failed: number; outdated: number; }
  interface Traffic { requests: number; failures: number; open: number; latencyMsP50: number | null; latencyMsP95: number | null; latencyMsP99: number | null; }
  interface Reason { code: string; message: string; remedy: string; }
  interface EvictionView { time: string; rule: string; victim: string; by: string | null; message: string; }
  interface PodView { name: string; index: number; attempt: number; node: string; phase: string; stopping: boolean; gpus: string[]; exitCode: number | null; readiness: string; ports: Port[]; gpuMemoryEnforcement: string; uid: number | null; }
  interface ProjectView { id: number; name: string; department: string; clusterId: number; defaultNodePools: string[]; quota: Record<string, Quota>; queues: QueueView[]; allow: string[]; uid: number; schedulingRules: SchedulingRules | null; departmentId: number; version: number; }
  interface DepartmentView { id: number; name: string; clusterId: number; projects: string[]; quota: Record<string, Quota>; queues: QueueView[]; schedulingRules: SchedulingRules | null; version: number; }
  interface QueueView { nodePool: string; rank: string; gpu: Standing | null; cpu: Standing | null; memory: Standing | null; }
  interface Standing { quota: number | null; limit: number | null; fairShare: number; held: number; waiting: number; }
  interface NodeView { id: number; name: string; ready: boolean; cordoned: boolean; simulated: boolean; pool: string; movingTo: string | null; labels: Record<string, string>; taints: Taint[]; gpus: GpuView[]; cpuCores: number; cpuCoresAllocated: number; memoryBytes: number; memoryBytesAllocated: number; extendedResources: Record<string, number>; features: string[]; pods: number; reservedFor: string | null; allow: string[]; networks: string[]; gpuMemoryEnforcement: string; findings: Finding[]; takesNoWork: boolean; storageClasses: string[]; address: string | null; }
  interface GpuView { uuid: string; model: string; memoryBytes: number; allocated: number; withheld: Withholding | null; migProfile: string | null; numaNode: number; linkGroup: number | null; pcieGroup: number | null; number: number; holders: GpuHolder[]; }
  interface GpuHolder { project: string | null; workload: string | null; share: number; }
  interface NodePoolView { id: number; name: string; settings: NodePoolSettings | null; nodes: number | null; readyNodes: number | null; gpus: number | null; gpusHeld: number | null; version: number; topologyId: number | null; }
  interface TopologyView { id: number; name: string; levels: string[]; nodePools: string[]; version: number; }
  interface ClusterView { id: number; name: string; settings: ClusterSettings | null; status: string; lastConnectedAt: string | null; nodes: number | null; readyNodes: number | null; createdAt: string; version: number; }
  interface Status { position: number; url: string | null; components: Component[]; sealingKey: string; logVersion: number; warnings: string[]; lastRecovery: Recovery | null; }
  interface Recovery { time: string; position: number; lostPosition: number | null; }
  interface Component { kind: string; name: string; pid: number; leader: boolean; url: string | null; cluster: string | null; workloadDomain: string | null; version: string | null; logVersion: number | null; warnings: string[]; }
  interface HistoryEntry { id: number; position: number; time: string; type: string; subject: string; subjectType: string; entityType: string; entityName: string; entityId: number | null; project: string | null; result: string; commandId: string | null; message: string; event: Event | null; action: string; subjectId: number | null; cluster: string | null; sourceIp: string | null; httpMethod: string | null; url: string | null; changes: FieldDifference[]; }
  interface ReplayResult { position: number; digest: string; matchesLive: boolean; commitHash: string; warnings: string[]; lastRecovery: Recovery | null; }
  interface Difference { change: string; entityType: string; entityName: string; entityId: number; project: string | null; fields: FieldDifference[]; }
  interface FieldDifference { field: string; before: string | null; after: string | null; }
  interface Preview { result: ActionResult | null; nodePool: string | null; nodes: string[]; reason: Reason | null; evictions: EvictionView[]; evictionCount: number; }
  interface SubjectView { id: number; name: string; type: string; clientId: string | null; sso: boolean; disabled: boolean; scope: string; firstName: string; lastName: string; description: string; uid: number | null; gid: number | null; supplementalGroups: number[]; groups: string[]; hasSecret: boolean; mustChangePassword: boolean; lastSignInAt: string | null; sessions: number; rules: AccessRuleView[]; createdBy: string; createdAt: string; updatedAt: string; version: number; runsAsUid: number; groupsWarning: string; }
  interface AccessKeyView { id: number; name: string; user: string; clientId: string; createdAt: string; expiresAt: string; lastUsedAt: string | null; }
  interface RoleView { id: number | null; name: string; description: string; predefined: boolean; disabled: boolean; permissionSets: string[]; permissions: string[]; createdBy: string | null; createdAt: string | null; updatedAt: string | null; version: number; }
  interface AccessRuleView { id: number; subjectType: string; subject: string; role: string; scope: string; active: boolean; createdBy: string; createdAt: string; lineage: Lineage | null; roleId: number | null; }
  interface IdentityProviderView { id: number; name: string; settings: IdentityProviderSettings | null; hasSecret: boolean; }
  interface JoinTokenView { id: number; usesLeft: number; labels: Record<string, string>; expiresAt: string; createdBy: string; createdAt: string; }
  interface Identity { name: string; type: string; method: string; sessionEndsAt: string | null; uid: number | null; gid: number | null; supplementalGroups: number[]; groups: string[]; rules: AccessRuleView[]; runsAsUid: number; groupsWarning: string; }
  interface Permits { permits: Permit[]; permissionSets: string[]; builtInTemplates: string[]; }
  interface Permit { lineage: Lineage | null; permissions: string[]; }
  interface Verdict { subjectType: string; subject: string; allowed: boolean; permission: string; rules: AccessRuleView[]; message: string; }
  interface GetReadings { }
  interface Readings { kind?: string; name?: string; readings?: Reading[]; }
  interface Reading { name?: string; help?: string; labels?: Record<string, string>; value?: number; counts?: number[]; }
  interface NodeSample { values: Record<string, number>; gpus: GpuSample[]; pods: PodSample[]; }
  interface GpuSample { uuid: string; values: Record<string, number>; }
  interface PodSample { run: PodRun | null; values: Record<string, number>; gpus: GpuSample[]; }
  interface UsageView { level: string; id: number; name: string; department: string | null; departmentId: number | null; project: string | null; pool: string | null; poolId: number | null; node: string | null; pod: number | null; gpu: number | null; values: Record<string, number>; points: UsagePoint[]; }
  interface UsagePoint { time: string; values: Record<string, number>; }
  interface Consumption { department: string | null; project: string | null; user: string | null; pool: string | null; since: string; until: string; gpuHours: number; gpuHoursWithinQuota: number; gpuHoursOverQuota: number; cpuCoreHours: number; memoryGibHours: number; waitingHours: number; starts: number; meanWaitSeconds: number | null; preemptions: number; cost: number | null; sampledIdleGpuHours: number | null; sampledPercent: number | null; }
  interface Query { question?: Question; cluster?: string; page?: string; }
  interface Question { list?: List; status?: GetStatus; history?: History; replay?: Replay; diff?: Diff; dryRun?: DryRun; readOutput?: ReadOutput; assignments?: GetAssignments; identity?: GetIdentity; settings?: GetSettings; checkAccess?: CheckAccess; podSecrets?: PodRun; connect?: Connect; checkTunnel?: Tunnel; visit?: Visit; route?: GetRoute; storeUpload?: UploadPart; readUpload?: ReadUpload; locate?: Locate; readings?: GetReadings; usage?: GetUsage; consumption?: GetConsumption; permits?: GetPermits; fetchFiles?: PodRun; retention?: GetRetention; networkMap?: GetNetworkMap; }
  interface Moment { position?: number; time?: string; }
  interface List { type?: string; name?: string; project?: string; phase?: string; at?: Moment; subject?: string; scope?: string; effective?: boolean; named?: string; window?: Window; skipIdleQueues?: boolean; }
  interface Window { offset?: number; limit?: number; newestFirst?: boolean; }
  interface Locate { type?: string; id?: number; at?: Moment; }
  interface Location { name?: string; cluster?: string; scope?: string; project?: string; lineage?: Lineage; }
  interface GetIdentity { }
  interface GetPermits { }
  interface GetSettings { at?: Moment; }
  interface CheckAccess { subject?: string; action?: string; object?: string; at?: Moment; }
  interface GetStatus { }
  interface History { entityType?: string; entityName?: string; project?: string; subject?: string; result?: string; since?: Moment; until?: Moment; after?: number; limit?: number; follow?: boolean; withEvents?: boolean; action?: string; cluster?: string; complete?: boolean; newestFirst?: boolean; }
  interface Replay { to?: Moment; head?: LogHead; }
  interface LogHead { position?: number; commitHash?: string; }
  interface Diff { from?: Moment; to?: Moment; }
  interface DryRun { actions?: Action[]; clusters?: string[]; }
  interface ReadOutput { project?: string; name?: string; pod?: number; attempt?: number; offset?: number; wait?: boolean; workloadId?: number; tail?: number; previous?: boolean; }
  interface GetAssignments { }
  interface GetUsage { level?: string; id?: number; name?: string; project?: string; pod?: number; at?: Moment; period?: Period; metrics?: string[]; }
  interface Period { since?: string; until?: string; points?: number; }
  interface GetConsumption { since?: Moment; until?: Moment; byDepartment?: boolean; byProject?: boolean; byUser?: boolean; byPool?: boolean; department?: string; project?: string; price?: number; poolPrices?: Record<string, number>; overQuotaFactor?: number; }
  interface Answer { position?: number; time?: string; refusal?: Refusal; nextPage?: string; total?: number; workloads?: WorkloadView[]; projects?: ProjectView[]; departments?: DepartmentView[]; nodes?: NodeView[]; nodePools?: NodePoolView[]; topologies?: TopologyView[]; clusters?: ClusterView[]; users?: SubjectView[]; serviceAccounts?: SubjectView[]; accessKeys?: AccessKeyView[]; roles?: RoleView[]; accessRules?: AccessRuleView[]; identityProviders?: IdentityProviderView[]; joinTokens?: JoinTokenView[]; assets?: AssetView[]; policies?: PolicyView[]; status?: Status; history?: HistoryEntry[]; replay?: ReplayResult; differences?: Difference[]; previews?: Preview[]; output?: Output; assignments?: Assignment[]; generation?: Generation; identity?: Identity; settings?: AccountSettings; verdicts?: Verdict[]; hiddenVerdicts?: number; podSecrets?: PodSecrets; tunnel?: Tunnel; site?: Site; route?: Route; upload?: UploadPart; location?: Location; readings?: Readings[]; usage?: UsageView[]; consumption?: Consumption[]; permits?: Permits; retention?: Retention; networkMap?: NetworkMap; }
}
