//! Chooses the files of an upload: all except those that git ignores or that `.allotignore` names.
//!
//! Inside a repository, git itself says what it ignores. Only git knows which files are tracked in
//! spite of a rule, and which configuration applies. Outside one, the `.gitignore` files within the
//! uploaded folder are followed.

use std::{
    collections::HashSet,
    ffi::OsStr,
    fs::{self, Metadata},
    os::unix::ffi::OsStrExt,
    path::{Path, PathBuf},
    process::Command,
    rc::Rc,
};

use anyhow::{Context, ensure};
use ignore::gitignore::Gitignore;

/// Called with each entry's path within the upload. A folder is visited before its contents.
type Visitor<'a> = dyn FnMut(&Path, &Metadata) -> anyhow::Result<()> + 'a;

/// The ignore rules that apply in one folder.
#[derive(Clone, Default)]
struct Rules {
    /// What the enclosing repository ignores, if there is one.
    ignored_by_git: Option<Rc<HashSet<PathBuf>>>,
    /// This list and the next are ordered from the outermost folder to the innermost.
    gitignores: Vec<Rc<Gitignore>>,
    allotignores: Vec<Rc<Gitignore>>,
}

/// Visits the entries in the order of their names, so that the archive is reproducible.
pub fn for_each_entry(folder: &Path, visit: &mut Visitor<'_>) -> anyhow::Result<()> {
    let root = fs::canonicalize(folder)?;
    let mut rules = Rules::default();
    // Rules in the folders above the upload apply too, as far up as the repository's root.
    if let Some(depth) = root.ancestors().position(is_repository) {
        let above: Vec<_> = root.ancestors().take(depth + 1).skip(1).collect();
        for folder in above.into_iter().rev() {
            rules = rules.within(folder)?;
        }
    }
    walk(&root, &root, &rules, visit)
}

fn walk(
    root: &Path,
    folder: &Path,
    outer_rules: &Rules,
    visit: &mut Visitor<'_>,
) -> anyhow::Result<()> {
    let rules = outer_rules.within(folder)?;
    let entries = fs::read_dir(folder).and_then(Iterator::collect::<Result<Vec<_>, _>>);
    let mut entries = entries.with_context(|| format!("cannot read {}", folder.display()))?;
    entries.sort_by_key(fs::DirEntry::file_name);
    for entry in entries {
        let path = entry.path();
        let metadata =
            entry.metadata().with_context(|| format!("cannot read {}", path.display()))?;
        let holds_data = metadata.is_file() || metadata.is_dir() || metadata.is_symlink();
        if !holds_data || entry.file_name() == ".git" || rules.ignores(&path, metadata.is_dir()) {
            continue;
        }
        visit(path.strip_prefix(root)?, &metadata)?;
        if metadata.is_dir() {
            walk(root, &path, &rules, visit)?;
        }
    }
    Ok(())
}

impl Rules {
    /// Returns the rules for `folder`, which must be a direct child of the folder that `self` is
    /// for.
    fn within(&self, folder: &Path) -> anyhow::Result<Self> {
        let mut rules = self.clone();
        if is_repository(folder) {
            rules.ignored_by_git = Some(Rc::new(ask_git(folder)?));
            rules.gitignores.clear();
        }
        if rules.ignored_by_git.is_none() {
            rules.gitignores.extend(read_rules(&folder.join(".gitignore"))?);
        }
        rules.allotignores.extend(read_rules(&folder.join(".allotignore"))?);
        Ok(rules)
    }

    fn ignores(&self, path: &Path, is_folder: bool) -> bool {
        // The innermost rule that matches decides, and `.allotignore` can include again what git
        // ignores.
        let files = self.allotignores.iter().rev().chain(self.gitignores.iter().rev());
        match files.map(|file| file.matched(path, is_folder)).find(|matched| !matched.is_none()) {
            Some(matched) => matched.is_ignore(),
            None => self
                .ignored_by_git
                .as_ref()
                .is_some_and(|ignored| path.ancestors().any(|above| ignored.contains(above))),
        }
    }
}

fn is_repository(folder: &Path) -> bool {
    // In a submodule or a linked work tree, `.git` is a file.
    folder.join(".git").is_file() || folder.join(".git/HEAD").exists()
}

fn read_rules(path: &Path) -> anyhow::Result<Option<Rc<Gitignore>>> {
    if !path.is_file() {
        return Ok(None);
    }
    match Gitignore::new(path) {
        (rules, None) => Ok(Some(Rc::new(rules))),
        (_, Some(error)) => Err(error).with_context(|| {
            format!("cannot read the rules in {}; mend it, or save it as UTF-8", path.display())
        }),
    }
}

/// Returns the untracked files and folders that the repository ignores.
fn ask_git(repository: &Path) -> anyhow::Result<HashSet<PathBuf>> {
    let mut git = Command::new("git");
    git.current_dir(repository).args([
        "ls-files",
        "-z",
        "--others",
        "--ignored",
        "--exclude-standard",
        "--directory",
    ]);
    let place = repository.display();
    let output = git.output().with_context(|| {
        format!("git must say what {place} ignores, and cannot be run; install it")
    })?;
    ensure!(
        output.status.success(),
        "git cannot say what {place} ignores: {}",
        String::from_utf8_lossy(&output.stderr).trim()
    );
    let names = output.stdout.split(|byte| *byte == 0).filter(|name| !name.is_empty());
    Ok(names.map(|name| repository.join(OsStr::from_bytes(name))).collect())
}
