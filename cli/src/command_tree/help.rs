//! Lays out `allot --help`. Clap can list subcommands under only one heading, so the list is
//! written here and passed to clap as a template.

use clap::{Command, Subcommand, builder::Styles};

use super::{
    administrators::AdministratorCommand, operators::OperatorCommand,
    researchers::ResearcherCommand,
};

const RESEARCHERS: &str = "Commands for researchers";
const ADMINISTRATORS: &str = "Commands for administrators";
const OPERATORS: &str = "Commands for operators";
const OTHER: &str = "Other commands";

pub const HEADINGS: [&str; 4] = [RESEARCHERS, ADMINISTRATORS, OPERATORS, OTHER];

fn heading_of(name: &str) -> &'static str {
    #[cfg(feature = "server")]
    if crate::services::Service::has_subcommand(name) {
        return OPERATORS;
    }
    if ResearcherCommand::has_subcommand(name) {
        RESEARCHERS
    } else if AdministratorCommand::has_subcommand(name) {
        ADMINISTRATORS
    } else if OperatorCommand::has_subcommand(name) {
        OPERATORS
    } else {
        OTHER
    }
}

/// Returns the visible top-level commands that belong under a heading.
pub fn commands_under<'a>(
    root: &'a Command,
    heading: &'a str,
) -> impl Iterator<Item = &'a Command> {
    root.get_subcommands()
        .filter(move |command| !command.is_hide_set() && heading_of(command.get_name()) == heading)
}

/// Clap does not wrap a template's text, so each top-level description must fit on one line.
pub fn root_template(root: &Command) -> String {
    let styles = Styles::default();
    let header = styles.get_header();
    let literal = styles.get_literal();
    let width = root.get_subcommands().map(|command| command.get_name().len()).max().unwrap_or(0);

    let mut template = String::from("{about-with-newline}\n{usage-heading} {usage}\n");
    for heading in HEADINGS {
        template += &format!("\n{header}{heading}:{header:#}\n");
        for command in commands_under(root, heading) {
            let name = command.get_name();
            let about = command.get_about().map(ToString::to_string).unwrap_or_default();
            template += &format!("  {literal}{name:width$}{literal:#}  {about}\n");
        }
    }
    template + &format!("\n{header}Options:{header:#}\n{{options}}{{after-help}}")
}
