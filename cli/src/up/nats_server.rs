//! Finding a `nats-server` that is new enough, and fetching one if there is none.

use std::{
    env,
    fs::{self, File, Permissions},
    io,
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
    process::{Command, Stdio},
    time::Duration,
};

use allot_client::http;
use allot_projections::{bus::OLDEST_SERVER, log::hash};
use anyhow::{Context, bail, ensure};
use flate2::read::GzDecoder;
use serde::Serialize;

use crate::{
    folders::user_folder,
    output::{self, Cell, Output, Rows},
};

const PROGRAM: &str = "nats-server";

/// Where Allot's Debian package has one.
const PACKAGED: &str = "/usr/lib/allot";

/// The makers' releases. `ALLOT_NATS_RELEASES` names a mirror of them.
const RELEASES: &str = "https://github.com/nats-io/nats-server/releases/download";
const RELEASE: &str = "v2.10.27";

/// The oldest Debian whose package is new enough. That package also runs on Debian 12.
const DEBIAN_SUITE: &str = "trixie";
const DEBIAN_KEYRING: &str = "/usr/share/keyrings/debian-archive-keyring.gpg";

/// With more, 2.10.27 has a race as it starts, and if it loses that it can never answer the other servers.
pub const ONE_CORE: &[(&str, &str)] = &[("GOMAXPROCS", "1")];

const DOWNLOAD_BYTES: u64 = 64 << 20;
const DOWNLOAD_PATIENCE: Duration = Duration::from_secs(300);

#[derive(Serialize)]
struct Found {
    path: PathBuf,
}

impl Rows for Found {
    const COLUMNS: &[&str] = &["path"];

    fn rows(&self) -> Vec<Vec<Cell>> {
        vec![vec![self.path.display().to_string().into()]]
    }
}

pub(crate) fn show(output: Output) -> anyhow::Result<()> {
    let found = Found { path: find()? };
    output.one(&found, || found.path.display().to_string())
}

pub fn find() -> anyhow::Result<PathBuf> {
    if let Some(stated) = env::var_os("ALLOT_NATS_SERVER").filter(|path| !path.is_empty()).map(PathBuf::from) {
        check(&stated).context("ALLOT_NATS_SERVER is of no use; point it at a newer server, or unset it")?;
        return Ok(stated);
    }
    let cache = user_folder("XDG_CACHE_HOME", ".cache");
    let folders = env::var_os("PATH").map(|path| env::split_paths(&path).collect::<Vec<_>>()).unwrap_or_default();
    if let Some(found) = folders
        .iter()
        .chain([&PACKAGED.into(), &cache])
        .map(|folder| folder.join(PROGRAM))
        .find(|path| check(path).is_ok())
    {
        return Ok(found);
    }
    fetch(&cache).with_context(|| {
        format!("cannot fetch {PROGRAM}; install {OLDEST_SERVER} or later on PATH, or name one in ALLOT_NATS_SERVER")
    })
}

fn check(server: &Path) -> anyhow::Result<()> {
    let said = run(Command::new(server).arg("--version"))?;
    let version = said.trim().rsplit_once('v').and_then(|(_, version)| semver::Version::parse(version).ok());
    let version = version.with_context(|| format!("{} is not {PROGRAM}", server.display()))?;
    ensure!(version >= OLDEST_SERVER, "{} is version {version}, and Allot needs {OLDEST_SERVER}", server.display());
    Ok(())
}

fn fetch(cache: &Path) -> anyhow::Result<PathBuf> {
    fs::create_dir_all(cache)?;
    let target = cache.join(PROGRAM);
    // Whoever waited here for another process finds its work done.
    let lock = File::create(cache.join("lock"))?;
    lock.lock()?;
    if check(&target).is_ok() {
        return Ok(target);
    }
    let work = tempfile::tempdir_in(cache)?;
    let announce = |source: &str| output::note(&format!("fetching {PROGRAM} from {source} into {}", cache.display()));
    let fetched = match (env::var("ALLOT_NATS_RELEASES").ok(), debian_mirror()) {
        (None, Some(mirror)) => {
            announce("Debian's archive");
            from_debian(&mirror, work.path())?
        }
        (releases, _) => {
            let releases = releases.as_deref().unwrap_or(RELEASES);
            announce(releases);
            from_release(releases, work.path())?
        }
    };
    check(&fetched)?;
    fs::rename(fetched, &target)?;
    Ok(target)
}

fn from_release(releases: &str, work: &Path) -> anyhow::Result<PathBuf> {
    let architecture = match env::consts::ARCH {
        "x86_64" => "amd64",
        "aarch64" => "arm64",
        other => bail!("there is no release to fetch for {other}"),
    };
    let get = |file: &str| {
        let url = format!("{}/{RELEASE}/{file}", releases.trim_end_matches('/'));
        let response = http::agent_for(&url, DOWNLOAD_PATIENCE).get(&url).call();
        response
            .and_then(|mut response| response.body_mut().with_config().limit(DOWNLOAD_BYTES).read_to_vec())
            .context(url)
    };
    let name = format!("{PROGRAM}-{RELEASE}-linux-{architecture}.tar.gz");
    let (sums, archive) = (String::from_utf8(get("SHA256SUMS")?)?, get(&name)?);
    let actual = [hex::encode(hash(&archive)), name];
    ensure!(
        sums.lines().any(|line| line.split_whitespace().eq(&actual)),
        "{} does not match its published SHA-256",
        actual[1]
    );

    for entry in tar::Archive::new(GzDecoder::new(archive.as_slice())).entries()? {
        let mut entry = entry?;
        if entry.header().entry_type().is_file() && entry.path()?.ends_with(PROGRAM) {
            let server = work.join(PROGRAM);
            io::copy(&mut entry, &mut File::create(&server)?)?;
            fs::set_permissions(&server, Permissions::from_mode(0o755))?;
            return Ok(server);
        }
    }
    bail!("the release holds no {PROGRAM}")
}

/// The archive that this system uses, if it is Debian's.
fn debian_mirror() -> Option<String> {
    let debian = fs::read_to_string("/etc/os-release").ok()?.lines().any(|line| line == "ID=debian");
    let format = ["indextargets", "--no-release-info", "--format", "$(REPO_URI)"];
    let sources =
        (debian && Path::new(DEBIAN_KEYRING).exists()).then(|| run(Command::new("apt-get").args(format)).ok())??;
    sources.lines().find(|uri| uri.trim_end_matches('/').ends_with("/debian")).map(str::to_owned)
}

/// Needs no root and changes nothing of the system's. Apt checks the archive's signature.
fn from_debian(mirror: &str, work: &Path) -> anyhow::Result<PathBuf> {
    for folder in ["lists/partial", "cache/archives/partial", "download"] {
        fs::create_dir_all(work.join(folder))?;
    }
    fs::write(
        work.join("sources.list"),
        format!("deb [signed-by={DEBIAN_KEYRING} target=Packages] {mirror} {DEBIAN_SUITE} main\n"),
    )?;
    let apt = |words: &[&str]| {
        let mut apt = Command::new("apt-get");
        for (option, path) in
            [("Dir::Etc::sourcelist", "sources.list"), ("Dir::State::lists", "lists"), ("Dir::Cache", "cache")]
        {
            apt.arg("-o").arg(format!("{option}={}", work.join(path).display()));
        }
        run(apt.args(["-o", "Dir::Etc::sourceparts=-"]).args(words).current_dir(work.join("download")))
    };
    apt(&["update"])?;
    apt(&["download", PROGRAM])?;
    let package = fs::read_dir(work.join("download"))?.next().context("apt downloaded nothing")??.path();
    run(Command::new("dpkg-deb").arg("--extract").arg(package).arg(work.join("unpacked")))?;
    Ok(work.join("unpacked/usr/sbin").join(PROGRAM))
}

fn run(command: &mut Command) -> anyhow::Result<String> {
    let program = command.get_program().display().to_string();
    let done = command.stdin(Stdio::null()).output().with_context(|| format!("cannot run {program}"))?;
    ensure!(done.status.success(), "{program} failed: {}", String::from_utf8_lossy(&done.stderr).trim());
    Ok(String::from_utf8_lossy(&done.stdout).into_owned())
}
