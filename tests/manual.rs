//! The manual's links lead somewhere, and its tutorial works.

use std::{
    env, fs,
    os::unix::fs::symlink,
    path::{Path, PathBuf},
    process::Command,
};

use pulldown_cmark::{CodeBlockKind, Event, Options, Parser, Tag, TagEnd};

use crate::system::cluster::{ALLOT, Cluster, text};

fn root() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("..")
}

#[derive(Default)]
struct Page {
    links: Vec<String>,
    headings: Vec<String>,
    shell_blocks: Vec<String>,
}

impl Page {
    fn read(path: &Path) -> Self {
        let source = fs::read_to_string(path).unwrap();
        let mut page = Self::default();
        let mut words = String::new();
        let mut is_shell = false;
        for event in Parser::new_ext(&source, Options::ENABLE_TABLES) {
            match event {
                Event::Start(Tag::Link { dest_url, .. } | Tag::Image { dest_url, .. }) => {
                    page.links.push(dest_url.into_string());
                }
                Event::Start(Tag::Heading { .. }) => words.clear(),
                Event::Start(Tag::CodeBlock(kind)) => {
                    is_shell = kind == CodeBlockKind::Fenced("sh".into());
                    words.clear();
                }
                Event::Text(more) | Event::Code(more) => words.push_str(&more),
                Event::End(TagEnd::Heading(_)) => page.headings.push(words.clone()),
                Event::End(TagEnd::CodeBlock) if is_shell => page.shell_blocks.push(words.clone()),
                _ => {}
            }
        }
        page
    }

    /// A heading's anchor is its lower-case text, without punctuation and with hyphens for spaces.
    fn has_anchor(&self, anchor: &str) -> bool {
        self.headings.iter().any(|heading| {
            let mut slug = heading.to_lowercase().replace(' ', "-");
            slug.retain(|character| character.is_alphanumeric() || "-_".contains(character));
            slug == anchor
        })
    }
}

fn pages() -> Vec<PathBuf> {
    let files = ignore::WalkBuilder::new(root()).require_git(false).build();
    let paths = files.map(|entry| entry.unwrap().into_path());
    paths.filter(|path| path.extension().is_some_and(|extension| extension == "md")).collect()
}

#[test]
fn every_link_within_the_project_leads_to_a_file_and_a_heading() {
    let mut checked = 0;
    let mut broken = Vec::new();
    for path in pages() {
        for link in Page::read(&path).links.iter().filter(|link| !link.contains(':')) {
            let (file, anchor) = link.split_once('#').unwrap_or((link, ""));
            let target = if file.is_empty() { path.clone() } else { path.with_file_name(file) };
            if !target.exists() || !(anchor.is_empty() || Page::read(&target).has_anchor(anchor)) {
                broken.push(format!("{}: {link}", path.display()));
            }
            checked += 1;
        }
    }
    assert!(checked > 0);
    assert!(broken.is_empty(), "{broken:#?}");
}

#[test]
fn the_tutorials_commands_work_and_show_what_it_says() {
    let blocks = Page::read(&root().join("docs/tutorial.md")).shell_blocks;
    let flags = blocks[0].trim().strip_prefix("allot up ").expect("it starts with `allot up`");
    let cluster = Cluster::start(flags);
    let folder = cluster.path("tutorial");
    fs::create_dir(&folder).unwrap();

    let mut shell = Command::new("bash");
    shell.args(["-e", "-o", "pipefail", "-c", &blocks[1..].concat()]).current_dir(folder);
    for (name, value) in cluster.command("status").get_envs() {
        match value {
            Some(value) => shell.env(name, value),
            None => shell.env_remove(name),
        };
    }
    symlink(ALLOT, cluster.path("allot")).unwrap();
    let binary_folder = cluster.path("").display().to_string();
    shell.env("PATH", format!("{binary_folder}:{}", env::var("PATH").unwrap()));
    let output = shell.output().unwrap();

    let shown = text(&output.stdout) + &text(&output.stderr);
    assert!(output.status.success(), "{shown}");
    for expected in
        ["vision/segment", "attempt 2 starts at step", "a quarter will do", "rank 1 of 2"]
    {
        assert!(shown.contains(expected), "{expected:?} is not in {shown}");
    }
    assert!(!shown.contains("attempt 2 starts at step 0"), "{shown}");
}
