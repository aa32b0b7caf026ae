//! The flags that make up a spec, in groups: a submission and a template have them all, and other assets have some.

mod container;
mod lifecycle;
pub mod of_kinds;
mod program;
mod resources;
mod scheduling;
mod storage;

use allot_bus_schemas::WorkloadSpec;
use clap::Args;
pub use resources::Resources;
pub use storage::Mounts;

pub trait Flags: Args {
    /// Sets only its own fields.
    fn fill(self, spec: &mut WorkloadSpec) -> anyhow::Result<()>;

    fn into_spec(self) -> anyhow::Result<WorkloadSpec> {
        let mut spec = WorkloadSpec::default();
        self.fill(&mut spec).map(|()| spec)
    }
}

#[derive(Args)]
pub struct Environment {
    #[command(flatten)]
    program: program::Program,
    #[command(flatten)]
    container: container::Container,
}

impl Flags for Environment {
    fn fill(self, spec: &mut WorkloadSpec) -> anyhow::Result<()> {
        self.program.fill(spec).and_then(|()| self.container.fill(spec))
    }
}

#[derive(Args)]
pub struct Everything {
    #[command(flatten)]
    environment: Environment,
    #[command(flatten)]
    resources: Resources,
    #[command(flatten)]
    mounts: Mounts,
    #[command(flatten)]
    scheduling: scheduling::Scheduling,
    #[command(flatten)]
    lifecycle: lifecycle::Lifecycle,
}

impl Flags for Everything {
    fn fill(self, spec: &mut WorkloadSpec) -> anyhow::Result<()> {
        self.environment.fill(spec)?;
        self.resources.fill(spec)?;
        self.mounts.fill(spec)?;
        self.scheduling.fill(spec)?;
        self.lifecycle.fill(spec)
    }
}

fn stated<T: Default + PartialEq>(value: T) -> Option<T> {
    (value != T::default()).then_some(value)
}

/// A value such as `path=/data,readwrite`. Names are read in any letter case, and one without `=` is `true`.
struct Fields<'a>(Vec<(String, &'a str)>);

impl<'a> Fields<'a> {
    /// `example` has every name that is known.
    fn read(text: &'a str, example: &str) -> Result<Self, String> {
        let split = |text: &'a str| {
            text.split(',').map(|field| field.split_once('=').unwrap_or((field, "true")))
        };
        let fields: Vec<_> =
            split(text).map(|(name, value)| (name.to_ascii_lowercase(), value)).collect();
        let is_known = |name: &str| {
            example
                .split(',')
                .any(|own| own.split('=').next().is_some_and(|own| own.eq_ignore_ascii_case(name)))
        };
        match fields.iter().find(|(name, _)| !is_known(name)) {
            Some((name, _)) => Err(format!("{name:?} is not known; write it like {example}")),
            None => Ok(Self(fields)),
        }
    }

    fn get(&self, name: &str) -> Option<&'a str> {
        self.0.iter().rfind(|(own, _)| own == name).map(|(_, value)| *value)
    }

    fn text(&self, name: &str) -> String {
        self.get(name).unwrap_or_default().to_owned()
    }

    /// With colons or semicolons between them.
    fn list(&self, name: &str) -> Vec<String> {
        self.get(name)
            .unwrap_or_default()
            .split([':', ';'])
            .filter(|own| !own.is_empty())
            .map(str::to_owned)
            .collect()
    }

    fn flag(&self, name: &str) -> Result<Option<bool>, String> {
        self.get(name)
            .map(|value| value.parse().map_err(|_| format!("{name} is true or false")))
            .transpose()
    }

    /// Zero when it is not there.
    fn word<W: allot_bus_schemas::Word>(&self, name: &str) -> Result<i32, String> {
        self.get(name).map_or(Ok(0), |word| W::from_word(word).map(Into::into))
    }
}
