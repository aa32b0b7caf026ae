//! The names of Run:ai's fields that Allot accepts, although its schemas do not have them.
//!
//! The names belong in this crate, because a policy reaches the control service with its field
//! names unconverted.

/// Other spellings of fields that Run:ai's manual uses, each with the field's real name.
const ALIASES: [(&str, &str); 4] = [
    ("gpuDeviceRequest", "gpuDevicesRequest"),
    ("configMapVolumes", "configMapVolume"),
    ("nfsServer", "server"),
    ("secretName", "passwordSecret"),
];

/// The fields that Allot lacks. Some are listed with the value that describes what Allot does
/// anyway.
///
/// Run:ai's clients send such fields unasked, and its API returns them. With the listed value
/// nothing is lost, so the field is dropped in silence. With any other value, the REST API refuses
/// the field and the importer reports it. A policy that names one loads with a warning.
const UNSUPPORTED: &[(&str, Option<&str>)] = &[
    ("autoDelete", Some("false")),
    ("clusterLocalAccessOnly", Some("false")),
    ("dataSharing", Some("false")),
    ("enforceRunaiScheduler", Some("true")),
    ("ephemeral", Some("false")),
    ("exposeExternally", Some("true")),
    ("gpuNetworkAccelerationDetection", Some("Auto")),
    ("isCustomPort", Some("false")),
    ("isCustomUrl", Some("false")),
    ("mountPropagation", Some("None")),
    ("mpiLauncherCreationPolicy", None),
    ("multiNode", None),
    ("ngcAuthSecret", None),
    ("nodeLevelSchedulerEnabled", Some("false")),
    ("notify", Some("false")),
    ("overProvisioningRatio", Some("1")),
    ("overrideUidGidInWorkspace", Some("false")),
    ("podAffinity", None),
    ("podAffinitySchedulingRule", None),
    ("podAffinityTopology", None),
    ("private", Some("false")),
    ("relatedUrls", None),
    ("replicas", None),
    ("resetPassword", Some("true")),
    ("restartPolicy", Some("RecreateGroupOnPodRestart")),
    ("scaleWindowSeconds", None),
    ("sshAuthMountPath", Some("/root/.ssh")),
    ("startupPolicy", Some("LeaderCreated")),
    ("url", None),
    ("userCredential", Some("false")),
    ("username", None),
    ("volumeMode", Some("Filesystem")),
    ("workers", None),
];

/// Returns the name that an alias stands for, in any letter case. Other names are unchanged.
pub fn real_name(name: &str) -> &str {
    let alias = ALIASES.iter().find(|(alias, _)| alias.eq_ignore_ascii_case(name));
    alias.map_or(name, |(_, real_name)| real_name)
}

/// Finds a field that Allot lacks by its name in any letter case, and returns its usual spelling.
pub fn find_unsupported(name: &str) -> Option<&'static str> {
    UNSUPPORTED.iter().map(|(field, _)| *field).find(|field| field.eq_ignore_ascii_case(name))
}

/// Whether a field with this value, given as text, can be dropped without loss.
pub fn is_ignored(field: &str, value: &str) -> bool {
    UNSUPPORTED.contains(&(field, Some(value)))
}
