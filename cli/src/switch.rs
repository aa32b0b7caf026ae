//! A flag that can be on, off, or left to its default.

use clap::Arg;

pub trait Switch {
    /// Lets `--flag` mean `--flag=true`, and also accepts `--flag=false`. The value needs its `=`,
    /// so that the next argument is not mistaken for the value.
    fn switch(self) -> Self;
}

impl Switch for Arg {
    fn switch(self) -> Self {
        self.num_args(0..=1).require_equals(true).default_missing_value("true").value_name("BOOL")
    }
}
