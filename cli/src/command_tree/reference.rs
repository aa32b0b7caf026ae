//! Generates `docs/reference/commands.md` from the command tree, and checks that the file is up to
//! date. Run the test with `UPDATE_CONTRACT=1` to rewrite the file.
//!
//! Many commands share their flags: every kind of workload has the same `logs`, for example. A
//! table of flags is written out where it first appears, and later commands link to it.

use std::{collections::BTreeMap, fs, path::Path};

use allot_bus_schemas::DEFAULT;
use clap::{Arg, ArgAction, Command};

use super::{build, help};

const INTRODUCTION: &str = "\
# Command reference

This page lists every `allot` command and flag. `allot COMMAND --help` prints the same text.

The page is generated. To change it, edit the help text in `cli/src`, and run
`UPDATE_CONTRACT=1 cargo test -p allot --lib`.

A duration has a unit, as in `90s`, `30m`, `2h` or `7d`. A size is written like `512Mi` or `20G`. A
flag marked \"repeatable\" can be given more than once. A flag shown with `[=BOOL]` means `true` \
    when
it is given without a value.

## Global options
";

#[derive(Default)]
struct Page {
    text: String,
    /// The command under which each table of flags first appeared, by the table's text.
    first_use: BTreeMap<String, String>,
}

impl Page {
    fn generate() -> String {
        let mut root = build();
        root.build();
        let mut page = Self::default();
        page.paragraph(INTRODUCTION.trim_end());
        page.paragraph(&flag_table(root.get_arguments().filter(|arg| arg.is_global_set())));
        page.after_help(&root);
        for heading in help::HEADINGS {
            let commands: Vec<_> =
                help::commands_under(&root, heading).filter(|command| is_listed(command)).collect();
            page.paragraph(&format!("## {heading}"));
            page.paragraph(&command_table("allot", &commands));
            for command in commands {
                page.command("allot", command);
            }
        }
        format!("{}\n", page.text.trim_end())
    }

    fn paragraph(&mut self, text: &str) {
        self.text += text;
        self.text += "\n\n";
    }

    fn command(&mut self, parent: &str, command: &Command) {
        let path = format!("{parent} {}", command.get_name());
        let level = if parent == "allot" { "###" } else { "####" };
        self.paragraph(&format!("{level} {path}"));
        self.paragraph(&format!("{}.", about(command)));

        let mut groups: Vec<(&str, Vec<&Arg>)> = Vec::new();
        for arg in command.get_arguments().filter(|arg| is_documented(arg)) {
            let heading = arg.get_help_heading().unwrap_or("Arguments");
            match groups.iter_mut().find(|(known, _)| *known == heading) {
                Some((_, args)) => args.push(arg),
                None => groups.push((heading, vec![arg])),
            }
        }
        for (heading, args) in groups {
            self.flags(&path, heading, &args);
        }
        self.after_help(command);

        let subcommands: Vec<_> = command.get_subcommands().filter(|sub| is_listed(sub)).collect();
        if !subcommands.is_empty() {
            self.paragraph(&command_table(&path, &subcommands));
        }
        for subcommand in subcommands {
            self.command(&path, subcommand);
        }
    }

    fn flags(&mut self, path: &str, heading: &str, args: &[&Arg]) {
        let table = flag_table(args.iter().copied());
        // Following a link to a very short table is more work than reading the table again.
        if args.len() > 2
            && let Some(first) = self.first_use.get(&table)
        {
            return self.paragraph(&format!("**{heading}:** the same as for {}.", link(first)));
        }
        if heading != "Arguments" {
            self.paragraph(&format!("**{heading}:**"));
        }
        self.paragraph(&table);
        self.first_use.insert(table, path.to_owned());
    }

    /// Writes the text that follows the flags in `--help`, with its examples as code. Examples that
    /// are the same as an earlier command's are left out.
    fn after_help(&mut self, command: &Command) {
        let Some(text) = command.get_after_help().map(ToString::to_string) else { return };
        if self.first_use.insert(text.clone(), String::new()).is_some() {
            return;
        }
        for paragraph in text.split("\n\n") {
            match paragraph.split_once(":\n") {
                Some(("Example" | "Examples", lines)) => {
                    let lines: Vec<_> =
                        lines.lines().map(|line| line.strip_prefix("  ").unwrap_or(line)).collect();
                    self.paragraph(&format!("```text\n{}\n```", lines.join("\n")));
                }
                _ => self.paragraph(paragraph),
            }
        }
    }
}

fn is_listed(command: &Command) -> bool {
    !command.is_hide_set() && command.get_name() != "help"
}

fn is_documented(arg: &Arg) -> bool {
    !arg.is_hide_set() && !arg.is_global_set() && arg.get_id() != "help"
}

fn about(command: &Command) -> String {
    command.get_about().map(ToString::to_string).unwrap_or_default()
}

fn link(path: &str) -> String {
    format!("[`{path}`](#{})", path.replace(' ', "-"))
}

fn table_row(name: &str, description: &str) -> String {
    format!("\n| {} | {} |", name.replace('|', "\\|"), description.replace('|', "\\|"))
}

fn command_table(parent: &str, commands: &[&Command]) -> String {
    let mut table = String::from("| Command | What it does |\n|---|---|");
    for command in commands {
        table += &table_row(&link(&format!("{parent} {}", command.get_name())), &about(command));
    }
    table
}

fn flag_table<'a>(args: impl Iterator<Item = &'a Arg>) -> String {
    let mut table = String::from("| Argument | Meaning |\n|---|---|");
    for arg in args {
        table += &table_row(&format!("`{}`", syntax(arg)), &meaning(arg));
    }
    table
}

fn syntax(arg: &Arg) -> String {
    let value = match arg.get_value_names() {
        Some([name, ..]) => name.to_string(),
        _ => arg.get_id().as_str().to_uppercase(),
    };
    let Some(long) = arg.get_long() else {
        return if arg.is_last_set() { format!("-- {value}") } else { value };
    };
    let flag = match arg.get_short() {
        Some(short) => format!("-{short}, --{long}"),
        None => format!("--{long}"),
    };
    if !arg.get_action().takes_values() {
        flag
    } else if arg.get_num_args().is_some_and(|count| count.min_values() == 0) {
        format!("{flag}[={value}]")
    } else {
        format!("{flag} {value}")
    }
}

fn meaning(arg: &Arg) -> String {
    let mut text = arg.get_help().map(ToString::to_string).unwrap_or_default();
    if arg.get_action().takes_values() {
        let choices = arg.get_possible_values();
        let choices: Vec<_> = choices.iter().map(|choice| choice.get_name()).collect();
        if !choices.is_empty() && choices != ["true", "false"] {
            text += &format!(" [one of: {}]", choices.join(", "));
        }
        if let [default] = arg.get_default_values()
            && !arg.is_hide_default_value_set()
        {
            // The default project comes from the configuration of whoever runs this test.
            let default =
                if arg.get_id() == "project" { DEFAULT.into() } else { default.to_string_lossy() };
            text += &format!(" [default: {default}]");
        }
    }
    if let Some(variable) = arg.get_env() {
        text += &format!(" [variable: {}]", variable.display());
    }
    if arg.is_required_set() {
        text += " [required]";
    }
    if matches!(arg.get_action(), ArgAction::Append) && !arg.is_last_set() {
        text += " [repeatable]";
    }
    text
}

#[test]
fn the_command_reference_is_up_to_date() {
    let path = Path::new(env!("CARGO_MANIFEST_DIR")).join("../docs/reference/commands.md");
    let page = Page::generate();
    if std::env::var_os("UPDATE_CONTRACT").is_some_and(|value| value == "1") {
        fs::write(&path, &page).unwrap();
    }
    assert!(
        fs::read_to_string(&path).is_ok_and(|stored| stored == page),
        "docs/reference/commands.md is out of date; run `UPDATE_CONTRACT=1 cargo test -p allot \
         --lib`"
    );
}

#[test]
fn every_command_and_flag_has_help() {
    let mut root = build();
    root.build();
    let mut missing = Vec::new();
    let mut pending = vec![("allot".to_owned(), &root)];
    while let Some((path, command)) = pending.pop() {
        if command.get_about().is_none() {
            missing.push(path.clone());
        }
        for arg in command.get_arguments().filter(|arg| is_documented(arg)) {
            if arg.get_help().is_none() {
                missing.push(format!("{path} {}", syntax(arg)));
            }
        }
        for subcommand in command.get_subcommands().filter(|sub| is_listed(sub)) {
            pending.push((format!("{path} {}", subcommand.get_name()), subcommand));
        }
    }
    assert!(missing.is_empty(), "add a doc comment to each of {missing:#?}");
}

#[test]
fn the_top_level_help_is_grouped_and_fits_100_columns() {
    let text = build().render_help().to_string();
    for heading in help::HEADINGS {
        assert!(text.contains(&format!("\n{heading}:\n  ")), "{text}");
    }
    assert!(text.lines().all(|line| line.chars().count() <= 100), "{text}");
}
