//! The fields of Run:ai's that Allot lacks, each with the value that describes what Allot does.
//!
//! Run:ai's clients send such fields unasked, and its API returns them. With the listed value
//! nothing is lost, so the field is dropped in silence. With any other value, the REST API refuses
//! the field and the importer reports it.

const IGNORED: &[(&str, &str)] = &[
    ("autoDelete", "false"),
    ("clusterLocalAccessOnly", "false"),
    ("dataSharing", "false"),
    ("enforceRunaiScheduler", "true"),
    ("ephemeral", "false"),
    ("exposeExternally", "true"),
    ("gpuNetworkAccelerationDetection", "Auto"),
    ("isCustomPort", "false"),
    ("isCustomUrl", "false"),
    ("mountPropagation", "None"),
    ("nodeLevelSchedulerEnabled", "false"),
    ("notify", "false"),
    ("overProvisioningRatio", "1"),
    ("overrideUidGidInWorkspace", "false"),
    ("private", "false"),
    ("resetPassword", "true"),
    ("restartPolicy", "RecreateGroupOnPodRestart"),
    ("sshAuthMountPath", "/root/.ssh"),
    ("startupPolicy", "LeaderCreated"),
    ("userCredential", "false"),
    ("volumeMode", "Filesystem"),
];

/// Whether a field with this value, given as text, can be dropped without loss.
pub fn is_ignored(field: &str, value: &str) -> bool {
    IGNORED.contains(&(field, value))
}
