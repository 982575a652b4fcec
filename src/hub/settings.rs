//! The variables of `huggingface_hub`, read in its order of precedence.

use std::fs;
use std::path::PathBuf;
use std::time::Duration;

/// Has no `Debug`, so that the token cannot reach a log by accident.
pub struct Settings {
    /// The wait before the first retry. It doubles up to eight times this.
    pub first_wait: Duration,
    pub(super) endpoint: String,
    pub(super) cache: PathBuf,
    pub(super) token: Option<Token>,
    pub(super) offline: bool,
    /// How long a server may stay silent.
    pub(super) timeout: Duration,
}

pub(super) struct Token {
    pub secret: String,
    /// The variable or file that holds it, for messages.
    pub source: String,
}

impl Settings {
    /// Reads the settings through `lookup`. An empty variable counts as unset.
    pub fn from_variables(lookup: impl Fn(&str) -> Option<String>) -> Settings {
        let text = |name: &str| lookup(name).map(|value| value.trim().to_owned()).filter(|value| !value.is_empty());
        let user = text("HOME").map(PathBuf::from).or_else(std::env::home_dir).unwrap_or_default();
        let path =
            |name: &str| text(name).map(|value| value.strip_prefix("~/").map_or((&value).into(), |v| user.join(v)));

        let home = path("HF_HOME")
            .unwrap_or_else(|| path("XDG_CACHE_HOME").unwrap_or_else(|| user.join(".cache")).join("huggingface"));
        let in_variable = |name: &str| Some(Token { secret: text(name)?, source: name.to_owned() });
        let in_file = || {
            let file = path("HF_TOKEN_PATH").unwrap_or_else(|| home.join("token"));
            let secret = fs::read_to_string(&file).ok()?.trim().to_owned();
            (!secret.is_empty()).then(|| Token { secret, source: file.display().to_string() })
        };
        let seconds = text("HF_HUB_DOWNLOAD_TIMEOUT").and_then(|value| value.parse::<u32>().ok());
        Settings {
            first_wait: Duration::from_secs(1),
            endpoint: text("HF_ENDPOINT").as_deref().unwrap_or("https://huggingface.co").trim_end_matches('/').into(),
            cache: path("HF_HUB_CACHE").or_else(|| path("HUGGINGFACE_HUB_CACHE")).unwrap_or_else(|| home.join("hub")),
            token: in_variable("HF_TOKEN").or_else(|| in_variable("HUGGING_FACE_HUB_TOKEN")).or_else(in_file),
            offline: text("HF_HUB_OFFLINE")
                .or_else(|| text("TRANSFORMERS_OFFLINE"))
                .is_some_and(|value| ["1", "on", "yes", "true"].contains(&value.to_lowercase().as_str())),
            timeout: Duration::from_secs(seconds.unwrap_or(30).max(1).into()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn settings(variables: &[(&str, &str)]) -> Settings {
        Settings::from_variables(|name| variables.iter().find(|(key, _)| *key == name).map(|(_, v)| v.to_string()))
    }

    #[test]
    fn the_first_cache_variable_that_is_set_wins() {
        let variables = [
            ("HF_HUB_CACHE", "~/a"),
            ("HUGGINGFACE_HUB_CACHE", "/b"),
            ("HF_HOME", "/c"),
            ("XDG_CACHE_HOME", "/d"),
            ("HF_HOME", ""),
            ("HOME", "/e"),
        ];
        let expected = ["/e/a", "/b", "/c/hub", "/d/huggingface/hub", "/e/.cache/huggingface/hub"];
        for (skip, cache) in expected.into_iter().enumerate() {
            assert_eq!(settings(&variables[skip..]).cache, PathBuf::from(cache));
        }
    }

    #[test]
    fn the_token_comes_from_a_variable_or_else_a_trimmed_file() {
        let home = tempfile::tempdir().unwrap();
        let other = home.path().join("other");
        fs::write(&other, "third\r\n").unwrap();
        fs::write(home.path().join("token"), " fourth\n").unwrap();
        let variables = [
            ("HF_TOKEN", "first"),
            ("HUGGING_FACE_HUB_TOKEN", "second"),
            ("HF_TOKEN_PATH", other.to_str().unwrap()),
            ("HF_HOME", home.path().to_str().unwrap()),
        ];
        for (skip, secret) in ["first", "second", "third", "fourth"].into_iter().enumerate() {
            assert_eq!(settings(&variables[skip..]).token.unwrap().secret, secret);
        }
    }

    #[test]
    fn offline_mode_takes_any_letter_case() {
        for (value, offline) in [("1", true), ("On", true), ("YES", true), ("true", true), ("0", false), ("", false)] {
            for name in ["HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE"] {
                assert_eq!(settings(&[(name, value), ("HOME", "/e")]).offline, offline);
            }
        }
    }
}
