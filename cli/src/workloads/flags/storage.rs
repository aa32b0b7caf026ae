//! The flags that mount something in a container.

use allot_bus_schemas::{
    ClaimInfo, ConfigMapVolume, DataVolume, EmptyDir, Git, HostPath, Medium, Nfs, Pvc, S3,
    SecretVolume, Storage, WorkloadSpec,
};
use clap::Args;

use super::{fields::Fields, traits::SpecFlags};
use crate::parsers::if_specified;

// Each example appears in `--help`, and also defines which fields its flag accepts.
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
    format!("Mount {what}, such as {example}")
}

#[derive(Args)]
#[command(next_help_heading = "Storage, for containers")]
pub struct Mounts {
    #[arg(
        long,
        value_name = "FIELDS",
        value_parser = host_path,
        help = help("a folder of the node", HOST_PATH)
    )]
    host_path: Vec<HostPath>,
    #[arg(
        long,
        value_name = "FIELDS",
        value_parser = empty_dir,
        help = help("an empty folder that lasts for one run", EMPTY_DIR)
    )]
    empty_dir_volume: Vec<EmptyDir>,
    #[arg(long, value_name = "FIELDS", value_parser = nfs, help = help("an NFS export", NFS))]
    nfs: Vec<Nfs>,
    #[arg(
        long,
        value_name = "FIELDS",
        value_parser = git,
        help = help("one commit of a git repository", GIT)
    )]
    git_sync: Vec<Git>,
    #[arg(long, value_name = "FIELDS", value_parser = bucket, help = help("an S3 bucket", BUCKET))]
    s3: Vec<S3>,
    #[arg(
        long,
        alias = "configmap-map-volume",
        value_name = "FIELDS",
        value_parser = config_map,
        help = help("a config map's values as files", CONFIG_MAP)
    )]
    config_map_volume: Vec<ConfigMapVolume>,
    #[arg(
        long,
        value_name = "FIELDS",
        value_parser = secret,
        help = help("a credential's values as files", SECRET)
    )]
    secret_volume: Vec<SecretVolume>,
    #[arg(
        long,
        value_name = "FIELDS",
        value_parser = existing_volume,
        help = help("an existing named volume", EXISTING_VOLUME)
    )]
    existing_pvc: Vec<Pvc>,
    #[arg(
        long,
        value_name = "FIELDS",
        value_parser = new_volume,
        help = help("a named volume that is created if it is missing", NEW_VOLUME)
    )]
    new_pvc: Vec<Pvc>,
    #[arg(
        long,
        value_name = "FIELDS",
        value_parser = data_volume,
        help = help("a named volume read-only", DATA_VOLUME)
    )]
    datavolume: Vec<DataVolume>,
}

fn read_only(fields: &Fields<'_>) -> Result<Option<bool>, String> {
    Ok(fields.boolean("readwrite")?.map(|is_writable| !is_writable))
}

fn host_path(text: &str) -> Result<HostPath, String> {
    let fields = Fields::parse(text, HOST_PATH)?;
    let path = fields.text("path");
    Ok(HostPath {
        mount_path: fields.get("mount").unwrap_or(&path).to_owned(),
        path,
        read_only: read_only(&fields)?,
        ..HostPath::default()
    })
}

fn empty_dir(text: &str) -> Result<EmptyDir, String> {
    let fields = Fields::parse(text, EMPTY_DIR)?;
    Ok(EmptyDir {
        name: fields.text("name"),
        path: fields.text("path"),
        size_limit: fields.text("size"),
        medium: fields.word::<Medium>("medium")?,
        exclude: false,
    })
}

fn nfs(text: &str) -> Result<Nfs, String> {
    let fields = Fields::parse(text, NFS)?;
    Ok(Nfs {
        server: fields.text("server"),
        path: fields.text("path"),
        mount_path: fields.text("mountpath"),
        read_only: read_only(&fields)?,
        ..Nfs::default()
    })
}

fn git(text: &str) -> Result<Git, String> {
    let fields = Fields::parse(text, GIT)?;
    Ok(Git {
        name: fields.text("name"),
        repository: fields.text("repository"),
        revision: fields.text("rev"),
        path: fields.text("path"),
        password_secret: fields.text("secret"),
        ..Git::default()
    })
}

fn bucket(text: &str) -> Result<S3, String> {
    let fields = Fields::parse(text, BUCKET)?;
    Ok(S3 {
        name: fields.text("name"),
        bucket: fields.text("bucket"),
        path: fields.text("path"),
        url: fields.text("url"),
        access_key_secret: fields.text("secret"),
        ..S3::default()
    })
}

fn config_map(text: &str) -> Result<ConfigMapVolume, String> {
    let fields = Fields::parse(text, CONFIG_MAP)?;
    Ok(ConfigMapVolume {
        config_map: fields.text("name"),
        mount_path: fields.text("path"),
        sub_path: fields.text("subpath"),
        ..ConfigMapVolume::default()
    })
}

fn secret(text: &str) -> Result<SecretVolume, String> {
    let fields = Fields::parse(text, SECRET)?;
    Ok(SecretVolume {
        secret: fields.text("name"),
        mount_path: fields.text("path"),
        sub_path: fields.text("subpath"),
        ..SecretVolume::default()
    })
}

fn existing_volume(text: &str) -> Result<Pvc, String> {
    Ok(Pvc { existing_pvc: Some(true), ..volume(&Fields::parse(text, EXISTING_VOLUME)?)? })
}

fn new_volume(text: &str) -> Result<Pvc, String> {
    Ok(Pvc { existing_pvc: Some(false), ..volume(&Fields::parse(text, NEW_VOLUME)?)? })
}

fn volume(fields: &Fields<'_>) -> Result<Pvc, String> {
    Ok(Pvc {
        claim_name: fields.text("claimname"),
        path: fields.text("path"),
        read_only: fields.boolean("ro")?,
        claim_info: if_specified(ClaimInfo {
            storage_class: fields.text("storageclass"),
            size: fields.text("size"),
            access_modes: None,
        }),
        ..Pvc::default()
    })
}

fn data_volume(text: &str) -> Result<DataVolume, String> {
    let fields = Fields::parse(text, DATA_VOLUME)?;
    Ok(DataVolume { id: fields.text("name"), mount_path: fields.text("mountpath"), exclude: false })
}

impl SpecFlags for Mounts {
    fn fill(self, spec: &mut WorkloadSpec) -> anyhow::Result<()> {
        let storage = Storage {
            host_path: self.host_path,
            empty_dir_volume: self.empty_dir_volume,
            nfs: self.nfs,
            git: self.git_sync,
            s3: self.s3,
            config_map_volume: self.config_map_volume,
            secret_volume: self.secret_volume,
            pvc: [self.existing_pvc, self.new_pvc].concat(),
            data_volume: self.datavolume,
        };
        spec.storage = if_specified(storage).map(Box::new);
        Ok(())
    }
}
