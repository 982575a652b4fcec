//! What the TOML files of recipes and experiments share: built-in names, paths and the places of mistakes.

use std::path::Path;

use anyhow::Result;

use crate::error::problem;

/// The text of that name among the `built_in` ones, or else of that file.
pub fn text_of(kind: &str, name: &str, built_in: &[(&str, &str)]) -> Result<String> {
    if let Some(&(_, text)) = built_in.iter().find(|(known, _)| *known == name) {
        return Ok(text.into());
    }
    let fix = format!("give a TOML file, or one of {}", Vec::from_iter(built_in.iter().map(|it| it.0)).join(", "));
    std::fs::read_to_string(name).map_err(|error| problem(format!("{kind} {name}: {error}"), fix))
}

/// A path written in `file`: what is beside the file if that `fits`, and else the path as it is.
pub fn beside(file: &Path, path: &str, fits: fn(&Path) -> bool) -> String {
    let beside = file.with_file_name(path);
    if !path.is_empty() && fits(&beside) { beside.display().to_string() } else { path.into() }
}

/// `FILE:LINE` for a byte of a TOML file's text.
pub(super) fn line_of(file: &str, text: &str, offset: usize) -> String {
    format!("{file}:{}", text[..offset].matches('\n').count() + 1)
}

pub fn syntax_error(file: &str, text: &str, error: &toml::de::Error) -> anyhow::Error {
    let line = line_of(file, text, error.span().map_or(0, |span| span.start));
    problem(format!("{line}: {}", error.message()), "correct the TOML there; text needs quotes")
}
