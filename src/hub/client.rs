//! Requests to the hub: where the token goes, what a refusal means, and when to try again.

use std::fmt::{self, Display};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::Duration;

use anyhow::{Error, Result};
use ureq::Agent;
use ureq::http::{HeaderMap, Method, Request, Uri};
use ureq::tls::{RootCerts, TlsConfig};

use super::settings::Token;
use super::{Settings, missing};
use crate::error::problem;

pub(super) const RETRIES: u32 = 5;
const MAX_REDIRECTS: usize = 10;
/// Twice the window of the hub's rate limits.
const MAX_WAIT: Duration = Duration::from_secs(600);
const SET_TOKEN: &str = "set HF_TOKEN to a read token from https://huggingface.co/settings/tokens";

pub(super) type Response = ureq::http::Response<ureq::Body>;

pub struct Client {
    pub(super) settings: Settings,
    /// Set once the hub has failed to answer, so that the next cached repositories do not each wait for it.
    pub(super) down: AtomicBool,
    agent: Agent,
}

/// A failure that may pass.
#[derive(Debug)]
pub(super) struct Transient {
    pub cause: String,
    /// What the hub asked for.
    wait: Option<Duration>,
}

impl Display for Transient {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let fix = "check the connection and HF_ENDPOINT, and run again; HF_HUB_OFFLINE=1 uses the cache alone";
        problem(&self.cause, fix).fmt(f)
    }
}

pub(super) fn transient(cause: impl Display) -> Error {
    Error::msg(Transient { cause: cause.to_string(), wait: None })
}

impl Client {
    pub fn new(settings: Settings) -> Client {
        #[allow(deprecated, reason = "ring lacks post-quantum key exchange, but builds far faster than aws-lc")]
        let tls = TlsConfig::builder()
            .root_certs(RootCerts::PlatformVerifier)
            .unversioned_rustls_crypto_provider(Arc::new(rustls::crypto::ring::default_provider()));
        let config = Agent::config_builder()
            .tls_config(tls.build())
            .user_agent(concat!("kern-train/", env!("CARGO_PKG_VERSION")))
            .accept_encoding("identity")
            .http_status_as_error(false)
            .max_redirects(0)
            .timeout_resolve(Some(settings.timeout))
            .timeout_connect(Some(settings.timeout))
            .timeout_per_read(Some(settings.timeout));
        Client { settings, down: AtomicBool::new(false), agent: config.build().into() }
    }

    /// Calls `attempt` until it succeeds, fails for good, or has failed `retries` more times.
    pub(super) fn retry<T>(&self, retries: u32, mut attempt: impl FnMut() -> Result<T>) -> Result<T> {
        for failures in 0..retries {
            let result = attempt();
            let Some(failure) = result.as_ref().err().and_then(Error::downcast_ref::<Transient>) else { return result };
            let wait = failure.wait.unwrap_or(self.settings.first_wait * (1 << failures.min(3))).min(MAX_WAIT);
            eprintln!("warning: {}; trying again in {} s", failure.cause, wait.as_secs());
            std::thread::sleep(wait);
        }
        attempt()
    }

    /// One attempt, from byte `from` on, through any redirects. A 404 from the hub is returned for the caller to read;
    /// any other refusal is an error.
    pub(super) fn send(&self, method: &Method, url: &str, from: u64) -> Result<Response> {
        let hub = parse(&self.settings.endpoint)?;
        let mut uri = parse(url)?;
        let mut metadata = HeaderMap::new();
        for _ in 0..MAX_REDIRECTS {
            let on_hub = uri.scheme() == hub.scheme() && uri.authority() == hub.authority();
            let host = uri.host().unwrap_or_default();
            let mut request = Request::builder().method(method).uri(&uri);
            if let Some(token) = self.settings.token.as_ref().filter(|_| on_hub) {
                request = request.header("authorization", format!("Bearer {}", token.secret));
            }
            if from > 0 {
                request = request.header("range", format!("bytes={from}-"));
            }
            let request = request.body(()).map_err(|_| self.bad_token())?;
            let mut response =
                self.agent.run(request).map_err(|error| transient(format!("cannot reach {host}: {error}")))?;

            // The hub describes a file in its redirect; the storage host behind it has etags of its own.
            for name in ["x-repo-commit", "x-linked-etag", "x-linked-size"] {
                if let Some(value) = metadata.get(name).or(response.headers().get(name)).cloned() {
                    metadata.insert(name, value.clone());
                    response.headers_mut().insert(name, value);
                }
            }
            match header(&response, "location").filter(|_| response.status().is_redirection()) {
                Some(_) if method == Method::HEAD && metadata.len() == 3 => return Ok(response),
                Some(location) => uri = parse(&join(&uri, location))?,
                None => return self.check(response, host, on_hub),
            }
        }
        Err(problem("the hub redirects in a circle", "check HF_ENDPOINT and any proxy"))
    }

    fn check(&self, response: Response, host: &str, on_hub: bool) -> Result<Response> {
        let answer = format!("{host} answered {}", response.status());
        let token = self.settings.token.as_ref();
        Err(match (response.status().as_u16(), header(&response, "x-error-code")) {
            (200 | 206, _) => return Ok(response),
            (408 | 429 | 500 | 502..=504, _) => Error::msg(Transient { cause: answer, wait: wait(&response) }),
            (_, None) if !on_hub => problem(answer, "check that no proxy or firewall blocks that host"),
            (_, Some("GatedRepo")) => {
                let terms = "accept its terms on its page at https://huggingface.co";
                let Some(Token { source, .. }) = token else {
                    return Err(problem("it is gated, and no token is set", format!("{terms}, then {SET_TOKEN}")));
                };
                let fix = format!("{terms}, and check that the token is valid and may read gated repositories");
                problem(format!("it is gated, and the token in {source} gives no access"), fix)
            }
            (_, Some("RevisionNotFound")) => missing("the hub has no such revision", "check the branch, tag or commit"),
            (401, None) if token.is_some() => self.bad_token(),
            // To a stranger, the hub answers alike for private repositories and absent ones.
            (401, _) | (_, Some("RepoNotFound")) => no_repository(),
            (404, _) => return Ok(response),
            (403, _) => problem(answer, format!("check that you may read it, and {SET_TOKEN}")),
            _ => problem(answer, "check HF_ENDPOINT and any proxy"),
        })
    }

    /// Where the token is and whether the hub takes it, for people.
    pub fn token_state(&self) -> Result<String> {
        let Some(Token { source, .. }) = &self.settings.token else {
            return Ok(format!("none; for gated models such as tiny-aya, {SET_TOKEN}"));
        };
        if self.settings.offline {
            return Ok(format!("in {source}, and not checked in offline mode"));
        }
        let response = self.send(&Method::GET, &format!("{}/api/whoami-v2", self.settings.endpoint), 0)?;
        let verdict = if response.status() == 404 { "this mirror cannot check it" } else { "the hub accepts it" };
        Ok(format!("in {source}, and {verdict}"))
    }

    fn bad_token(&self) -> Error {
        let source = self.settings.token.as_ref().map_or("HF_TOKEN", |token| &token.source);
        problem(format!("the token in {source} is not valid"), format!("remove it, or {SET_TOKEN}"))
    }
}

pub(super) fn no_repository() -> Error {
    missing(
        "no such folder, and no such repository on the hub",
        format!("check the name; if it is private, {SET_TOKEN}"),
    )
}

pub(super) fn header<'a>(response: &'a Response, name: &str) -> Option<&'a str> {
    response.headers().get(name)?.to_str().ok()
}

/// The URL in `Link: <URL>; rel="next"`, for a `response` to `url`.
pub(super) fn next_page(response: &Response, url: &str) -> Result<Option<String>> {
    let mut links = header(response, "link").unwrap_or_default().split('<').filter_map(|link| link.split_once('>'));
    let base = parse(url)?;
    Ok(links.find(|(_, about)| about.contains("rel=\"next\"")).map(|(next, _)| join(&base, next)))
}

/// The seconds in `RateLimit: "api";r=0;t=55` or in `Retry-After`.
fn wait(response: &Response) -> Option<Duration> {
    // `RateLimit` comes with other answers too, where it only tells when the window ends.
    let limit = header(response, "ratelimit").filter(|_| response.status() == 429);
    let window = limit.and_then(|limit| limit.split(';').find_map(|field| field.trim().strip_prefix("t=")));
    window.or(header(response, "retry-after"))?.trim().parse().ok().map(Duration::from_secs)
}

fn parse(url: &str) -> Result<Uri> {
    // The URL is not quoted: it can hold a password or a signature.
    let uri = url.parse::<Uri>().ok().filter(|uri| matches!(uri.scheme_str(), Some("http" | "https")));
    uri.ok_or_else(|| problem("the hub's address is not a URL", "set HF_ENDPOINT like https://huggingface.co"))
}

/// Resolves a `location`, which may be relative, against `base`.
fn join(base: &Uri, location: &str) -> String {
    let (scheme, authority) = (base.scheme_str().unwrap_or_default(), base.authority().map_or("", |a| a.as_str()));
    if location.starts_with("http://") || location.starts_with("https://") {
        location.to_owned()
    } else if location.starts_with("//") {
        format!("{scheme}:{location}")
    } else if location.starts_with('/') {
        format!("{scheme}://{authority}{location}")
    } else {
        format!("{scheme}://{authority}{}/{location}", base.path().rsplit_once('/').unwrap_or_default().0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn locations_resolve_as_in_rfc_3986() {
        let base = "http://a/b/c/d;p?q".parse().unwrap();
        for (location, url) in
            [("g", "http://a/b/c/g"), ("/g", "http://a/g"), ("//g", "http://g"), ("https://g", "https://g")]
        {
            assert_eq!(join(&base, location), url);
        }
    }

    #[test]
    fn the_wait_is_what_the_hub_asks_for() {
        let asked = |status: u16, name: &str, value: &str| {
            let response = ureq::http::Response::builder().status(status).header(name, value);
            wait(&response.body(ureq::Body::builder().data("")).unwrap()).map(|wait| wait.as_secs())
        };
        assert_eq!(asked(429, "RateLimit", "\"api\";r=0;t=55"), Some(55));
        assert_eq!(asked(503, "RateLimit", "\"api\";r=400;t=55"), None);
        assert_eq!(asked(503, "Retry-After", "7"), Some(7));
    }
}
