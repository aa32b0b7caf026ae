//! Converts saved responses of Run:ai's API into manifests, and reports what is not carried over.
//!
//! An [`Export`] collects the objects in the saved files. Each is then converted into a manifest
//! by the module for its kind, which takes the fields that it understands out of the object.
//! Whatever is left in the object goes into the [`Report`], so nothing is lost in silence.
//!
//! Before a manifest is written, it is applied to a [`Rehearsal`], an in-memory cluster that
//! follows the real rules. The output is therefore known to apply, in its order, to a new cluster.
//!
//! Objects stay JSON values until the fields that Allot supports have been picked out. An export
//! may have any fields of any version of Run:ai, and each unknown one must be reported by name
//! rather than refused.

mod access;
mod assets;
mod export;
mod importer;
mod json;
mod object;
mod organization;
mod policies;
mod rehearsal;
mod report;
mod secrets;
mod specs;
mod templates;

use allot_bus_schemas::{DEFAULT, Refusal};
pub use export::{Export, check_file_count};
use importer::Importer;
use object::ObjectKind;
pub use rehearsal::Rehearsal;
pub use report::{Note, ObjectName, Report, Status};

/// The names that an export's cluster can get, if it has only one.
pub struct TargetCluster {
    /// The cluster that the user asked for.
    pub specified: Option<String>,
    /// The cluster that the user's commands go to by default.
    pub current: Option<String>,
}

pub struct Imported {
    /// YAML documents, in the order in which they must be applied.
    pub manifests: String,
    pub report: Report,
}

/// Converts every object of an export. `rehearsal` must start as a new cluster does.
pub fn convert(
    mut export: Export,
    target: TargetCluster,
    rehearsal: Box<dyn Rehearsal>,
) -> Result<Imported, Refusal> {
    let mut importer = Importer::new(rehearsal, export.take_notes());

    let clusters = export.take_clusters();
    if let [only] = clusters.as_slice() {
        let name = target.specified.or(target.current).unwrap_or_else(|| DEFAULT.into());
        importer.map_to_existing_cluster(only, &name)?;
    } else if clusters.len() > 1 && target.specified.is_some() {
        return Err(Refusal::invalid(
            "the export has several clusters, which keep their names; leave out --cluster",
        ));
    } else {
        importer.import_all(clusters, organization::cluster);
    }

    // Each kind comes after the kinds that it can refer to.
    importer.import_all(export.take(ObjectKind::Topology), organization::topology);
    importer.import_all(export.take(ObjectKind::NodePool), organization::pool);
    importer.import_all(export.take(ObjectKind::Department), organization::department);
    importer.import_all(export.take(ObjectKind::Project), organization::project);
    importer.import_all(export.take(ObjectKind::Role), access::role);
    importer.import_all(export.take(ObjectKind::User), access::user);
    importer.import_all(export.take(ObjectKind::ServiceAccount), access::service_account);
    importer.import_all(export.take(ObjectKind::AccessRule), access::rule);
    importer.import_all(export.take(ObjectKind::Credential), assets::credential);
    importer.import_all(export.take(ObjectKind::ComputeResource), assets::compute);
    importer.import_all(export.take(ObjectKind::Environment), assets::environment);
    importer.import_all(export.take(ObjectKind::DataSource), assets::data_source);
    importer.import_all(export.take(ObjectKind::Template), templates::template);
    importer.import_all(export.take(ObjectKind::Policy), policies::policy);
    Ok(importer.finish())
}
