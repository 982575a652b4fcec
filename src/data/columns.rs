//! Which column holds what. Columns go by name, never by position.

use std::collections::BTreeMap;
use std::fmt;
use std::str::FromStr;

use anyhow::{Result, anyhow, bail};
use serde::de::IntoDeserializer;
use serde::{Deserialize, Serialize};
use unicode_normalization::UnicodeNormalization;

use crate::error::problem;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(super) enum Field {
    Query,
    Positive,
    #[serde(alias = "negatives")]
    Negative,
    Context,
    Answer,
    Answers,
    Impossible,
    Label,
    Title,
    Id,
    Text,
    Document,
}

impl fmt::Display for Field {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.serialize(f)
    }
}

/// The user's own column names, as `query=NAME,positive=NAME+NAME`. An empty name switches a field off.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Columns(BTreeMap<Field, String>);

impl Columns {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }
}

impl FromStr for Columns {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        let mut columns = BTreeMap::new();
        for pair in text.split(',') {
            let Some((field, name)) = pair.split_once('=') else {
                bail!(problem(format!("{pair:?} has no '='"), "write query=NAME,positive=NAME,negative=NAME+NAME"));
            };
            let field = Field::deserialize(field.trim().into_deserializer())
                .map_err(|error: serde::de::value::Error| anyhow!(error))?;
            if columns.insert(field, name.trim().to_owned()).is_some() {
                bail!(problem(format!("{field} is given twice"), "join several columns with +, as in negative=A+B"));
            }
        }
        Ok(Self(columns))
    }
}

/// What one kind of file holds.
pub(super) struct Layout {
    /// Each field's usual names in `plain` form, best first, separated by spaces.
    pub names: &'static [(Field, &'static str)],
    /// The file must have at least one field of each group.
    pub needs: &'static [&'static [Field]],
}

/// The columns of one file that hold a field, as positions in its header.
#[derive(Default)]
pub(super) struct Binding(pub Vec<(Field, usize)>);

impl Binding {
    pub fn has(&self, field: Field) -> bool {
        self.0.iter().any(|&(bound, _)| bound == field)
    }
}

/// A name without its case, spaces, punctuation and Unicode form.
pub(super) fn plain(name: &str) -> String {
    name.nfkc().filter(|c| c.is_alphanumeric()).flat_map(char::to_lowercase).collect()
}

impl Layout {
    /// Finds each field's columns. `check` then says whether they are enough.
    pub fn bind(&self, header: &[String], columns: &Columns) -> Binding {
        let names: Vec<String> = header.iter().map(|name| plain(name)).collect();
        let mut bound = Vec::new();
        for &(field, _) in self.names {
            let Some(given) = columns.0.get(&field).filter(|given| !given.is_empty()) else { continue };
            let found = match header.iter().position(|name| name == given) {
                Some(exact) => Some(vec![vec![exact]]),
                None => {
                    let parts = given.split('+').map(|part| find(field, &plain(part), &names));
                    parts.map(|found| (!found.is_empty()).then_some(found)).collect()
                }
            };
            bound.extend(found.into_iter().flatten().flatten().map(|at| (field, at)));
        }
        let taken: Vec<usize> = bound.iter().map(|&(_, at)| at).collect();
        for &(field, usual) in self.names.iter().filter(|(field, _)| !columns.0.contains_key(field)) {
            for name in usual.split_whitespace() {
                let before = bound.len();
                let free = find(field, name, &names).into_iter().filter(|at| !taken.contains(at));
                bound.extend(free.map(|at| (field, at)));
                if bound.len() > before && !is_repeatable(field) {
                    break;
                }
            }
        }
        Binding(bound)
    }

    /// Refuses a binding that lacks a needed field or one that the user named, or has two columns for one field.
    pub fn check(&self, binding: &Binding, header: &[String], columns: &Columns) -> Result<()> {
        let among = || {
            let shown = header.iter().filter(|name| !name.is_empty()).take(20).map(|name| format!("\"{name:.40}\""));
            format!("the columns are [{}]", shown.collect::<Vec<_>>().join(", "))
        };
        for &(field, _) in self.names {
            let fix = format!("name the right one with --columns {field}=NAME");
            match (binding.0.iter().filter(|&&(bound, _)| bound == field).count(), columns.0.get(&field)) {
                (0, Some(given)) if !given.is_empty() => {
                    bail!(problem(format!("there is no column {given:?}; {}", among()), fix))
                }
                (2.., _) if !is_repeatable(field) => {
                    bail!(problem(format!("several columns could be the {field}; {}", among()), fix))
                }
                _ => {}
            }
        }
        if let Some(&&[field, ..]) = self.needs.iter().find(|group| !group.iter().any(|&field| binding.has(field))) {
            // `--columns` does not reach judgements.
            let fix = if self.needs.contains(&&[Field::Document][..]) {
                "give it a header that names its columns query-id, corpus-id and score".into()
            } else {
                format!("name a column \"{field}\" in the header, or pass --columns {field}=NAME")
            };
            bail!(problem(format!("there is no {field} column; {}", among()), fix));
        }
        Ok(())
    }
}

fn is_repeatable(field: Field) -> bool {
    matches!(field, Field::Positive | Field::Negative)
}

/// The columns called `wanted`, and for passages `wanted_1` to `wanted_n` too, in the order of their numbers.
fn find(field: Field, wanted: &str, names: &[String]) -> Vec<usize> {
    let fits = |number: &str| number.is_empty() || is_repeatable(field) && number.bytes().all(|b| b.is_ascii_digit());
    let mut found: Vec<usize> =
        (0..names.len()).filter(|&at| names[at].strip_prefix(wanted).is_some_and(fits)).collect();
    found.sort_by_key(|&at| (names[at].len(), &names[at]));
    found
}
