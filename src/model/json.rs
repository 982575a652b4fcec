//! JSON files, with errors that name the file or the key.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

use crate::error::problem;

pub fn read_json(path: &Path) -> Result<Value> {
    let text = std::fs::read_to_string(path).with_context(|| path.display().to_string())?;
    serde_json::from_str(text.trim_start_matches('\u{feff}')).map_err(|error| {
        problem(format!("{}: {error}", path.display()), "correct the JSON there, or fetch the file again")
    })
}

/// Typed access to a JSON object, in which null counts as absent.
#[derive(Clone, Copy)]
pub(super) struct Keys<'a>(pub &'a Value);

impl Keys<'_> {
    pub fn get<T: DeserializeOwned>(self, key: &str) -> Result<Option<T>> {
        let value = &self.0[key];
        Option::deserialize(value).map_err(|error| problem(format!("{key}: {error}"), "correct that value"))
    }

    pub fn need<T: DeserializeOwned>(self, key: &str) -> Result<T> {
        self.get(key)?.ok_or_else(|| problem(format!("{key} is missing"), "add it, or fetch the file again"))
    }

    pub fn flag(self, key: &str) -> Result<bool> {
        Ok(self.get(key)?.unwrap_or(false))
    }

    /// Refuses a key that is set to anything but one of `allowed`.
    pub fn only(self, key: &str, allowed: &[Value]) -> Result<()> {
        let value = &self.0[key];
        let fix = match allowed.first() {
            Some(usual) => format!("use a model whose {key} is {usual}"),
            None => format!("use a model without {key}"),
        };
        ensure!(value.is_null() || allowed.contains(value), problem(format!("{key} = {value} is not supported"), fix));
        Ok(())
    }

    pub fn size(self, key: &str, default: Option<usize>, most: usize) -> Result<usize> {
        let size = self.get(key)?.or(default).map_or_else(|| self.need(key), Ok)?;
        ensure!((1..=most).contains(&size), problem(format!("{key} is {size}"), format!("it must be 1 to {most}")));
        Ok(size)
    }
}
