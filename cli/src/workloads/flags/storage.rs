//! The flags that mount something in a container.

use allot_bus_schemas::{
    ClaimInfo, ConfigMapVolume, DataVolume, EmptyDir, Git, HostPath, Medium, Nfs, Pvc, S3,
    SecretVolume, Storage, WorkloadSpec,
};
use clap::Args;

use super::{Fields, Flags, stated};

const HOST_PATH: &str = "path=/data,mount=/data,readwrite";
const EMPTY_DIR: &str = "name=tmp,path=/scratch,medium=Memory,size=8Gi";
const NFS: &str = "server=filer,path=/export,mountpath=/data,readwrite";
const GIT: &str =
    "name=code,repository=https://host/code.git,rev=main,path=/code,secret=CREDENTIAL";
const BUCKET: &str = "name=data,bucket=data,path=/data,url=https://host,secret=CREDENTIAL";
const CONFIG_MAP: &str = "name=MAP,path=/config,subpath=KEY";
const SECRET: &str = "name=CREDENTIAL,path=/secrets,subpath=KEY";
const EXISTING_VOLUME: &str = "claimname=VOLUME,path=/data,ro";
const NEW_VOLUME: &str = "claimname=VOLUME,path=/data,storageclass=CLASS,size=1T,ro";
const DATA_VOLUME: &str = "name=VOLUME,mountpath=/data";

fn help(what: &str, example: &str) -> String {
    format!("{what}, such as {example}")
}

#[derive(Args)]
#[command(next_help_heading = "Storage, for containers")]
pub struct Mounts {
    #[arg(long, value_name = "FIELDS", value_parser = host_path, help = help("A folder of the node", HOST_PATH))]
    host_path: Vec<HostPath>,
    #[arg(long, value_name = "FIELDS", value_parser = empty_dir, help = help("An empty folder, for one run", EMPTY_DIR))]
    empty_dir_volume: Vec<EmptyDir>,
    #[arg(long, value_name = "FIELDS", value_parser = nfs, help = help("An NFS export", NFS))]
    nfs: Vec<Nfs>,
    #[arg(long, value_name = "FIELDS", value_parser = git, help = help("One commit of a repository", GIT))]
    git_sync: Vec<Git>,
    #[arg(long, value_name = "FIELDS", value_parser = bucket, help = help("A bucket", BUCKET))]
    s3: Vec<S3>,
    #[arg(long, alias = "configmap-map-volume", value_name = "FIELDS", value_parser = config_map, help = help("A config map's files", CONFIG_MAP))]
    config_map_volume: Vec<ConfigMapVolume>,
    #[arg(long, value_name = "FIELDS", value_parser = secret, help = help("A credential's values, as files", SECRET))]
    secret_volume: Vec<SecretVolume>,
    #[arg(long, value_name = "FIELDS", value_parser = |text: &str| volume(text, true), help = help("A named volume", EXISTING_VOLUME))]
    existing_pvc: Vec<Pvc>,
    #[arg(long, value_name = "FIELDS", value_parser = |text: &str| volume(text, false), help = help("One that is created if need be", NEW_VOLUME))]
    new_pvc: Vec<Pvc>,
    #[arg(long, value_name = "FIELDS", value_parser = data_volume, help = help("One to read", DATA_VOLUME))]
    datavolume: Vec<DataVolume>,
}

fn read_only(fields: &Fields<'_>) -> Result<Option<bool>, String> {
    Ok(fields.flag("readwrite")?.map(|writes| !writes))
}

fn host_path(text: &str) -> Result<HostPath, String> {
    let own = Fields::read(text, HOST_PATH)?;
    let (path, mount_path) =
        (own.text("path"), own.get("mount").or(own.get("path")).unwrap_or_default().to_owned());
    Ok(HostPath { path, mount_path, read_only: read_only(&own)?, ..HostPath::default() })
}

fn empty_dir(text: &str) -> Result<EmptyDir, String> {
    let own = Fields::read(text, EMPTY_DIR)?;
    let [name, path, size_limit] = ["name", "path", "size"].map(|field| own.text(field));
    Ok(EmptyDir { name, path, size_limit, medium: own.word::<Medium>("medium")?, exclude: false })
}

fn nfs(text: &str) -> Result<Nfs, String> {
    let own = Fields::read(text, NFS)?;
    let [server, path, mount_path] = ["server", "path", "mountpath"].map(|field| own.text(field));
    Ok(Nfs { server, path, mount_path, read_only: read_only(&own)?, ..Nfs::default() })
}

fn git(text: &str) -> Result<Git, String> {
    let own = Fields::read(text, GIT)?;
    let [name, repository, revision, path, password_secret] =
        ["name", "repository", "rev", "path", "secret"].map(|field| own.text(field));
    Ok(Git { name, repository, revision, path, password_secret, ..Git::default() })
}

fn bucket(text: &str) -> Result<S3, String> {
    let own = Fields::read(text, BUCKET)?;
    let [name, bucket, path, url, access_key_secret] =
        ["name", "bucket", "path", "url", "secret"].map(|field| own.text(field));
    Ok(S3 { name, bucket, path, url, access_key_secret, ..S3::default() })
}

fn files(text: &str, example: &str) -> Result<[String; 3], String> {
    Fields::read(text, example).map(|own| ["name", "path", "subpath"].map(|field| own.text(field)))
}

fn config_map(text: &str) -> Result<ConfigMapVolume, String> {
    let [config_map, mount_path, sub_path] = files(text, CONFIG_MAP)?;
    Ok(ConfigMapVolume { config_map, mount_path, sub_path, ..ConfigMapVolume::default() })
}

fn secret(text: &str) -> Result<SecretVolume, String> {
    let [secret, mount_path, sub_path] = files(text, SECRET)?;
    Ok(SecretVolume { secret, mount_path, sub_path, ..SecretVolume::default() })
}

fn volume(text: &str, exists: bool) -> Result<Pvc, String> {
    let own = Fields::read(text, if exists { EXISTING_VOLUME } else { NEW_VOLUME })?;
    let [claim_name, path, storage_class, size] =
        ["claimname", "path", "storageclass", "size"].map(|field| own.text(field));
    let claim_info = stated(ClaimInfo { storage_class, size, access_modes: None });
    Ok(Pvc {
        claim_name,
        path,
        existing_pvc: Some(exists),
        read_only: own.flag("ro")?,
        claim_info,
        ..Pvc::default()
    })
}

fn data_volume(text: &str) -> Result<DataVolume, String> {
    Fields::read(text, DATA_VOLUME).map(|own| DataVolume {
        id: own.text("name"),
        mount_path: own.text("mountpath"),
        exclude: false,
    })
}

impl Flags for Mounts {
    fn fill(self, spec: &mut WorkloadSpec) -> anyhow::Result<()> {
        let Self { host_path, empty_dir_volume, nfs, s3, config_map_volume, secret_volume, .. } =
            self;
        let (git, pvc, data_volume) =
            (self.git_sync, [self.existing_pvc, self.new_pvc].concat(), self.datavolume);
        spec.storage = stated(Storage {
            host_path,
            empty_dir_volume,
            nfs,
            git,
            s3,
            config_map_volume,
            secret_volume,
            pvc,
            data_volume,
        })
        .map(Box::new);
        Ok(())
    }
}
