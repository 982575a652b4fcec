//! A hub on loopback that serves folders as repositories.
//!
//! ```ignore
//! let hub = MockHub::start();
//! hub.publish(Kind::Dataset, "owner/name", folder);
//! Command::new(env!("CARGO_BIN_EXE_kern-train")).envs(hub.variables());
//! ```
//!
//! Like the real hub it pages its listings, and redirects small files to a relative location and large ones to a
//! storage host, here a second port under another name.

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, Read, Seek, SeekFrom, Write};
use std::net::{TcpListener, TcpStream};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::thread;

use kern_train::hub::Kind;
use percent_encoding::percent_decode_str;
use serde_json::json;
use sha2::{Digest, Sha256};
use tempfile::TempDir;
use walkdir::WalkDir;

/// The one token that opens gated repositories.
pub const TOKEN: &str = "hf_accepted";
/// A valid token whose owner has accepted no terms. The hub rejects all others.
pub const OTHER_TOKEN: &str = "hf_stranger";
/// Files of this size or more are in large-file storage.
pub const LARGE: u64 = 1024;
const PAGE: usize = 3;

pub struct MockHub {
    state: Arc<Mutex<State>>,
    endpoint: String,
    home: TempDir,
}

#[derive(Clone)]
pub struct Request {
    pub to_storage: bool,
    pub method: String,
    pub target: String,
    pub token: Option<String>,
    /// Where its range starts.
    pub from: Option<u64>,
}

#[derive(Clone, Copy)]
pub enum Fault {
    /// Answers with this status. A 429 names a wait of 0 s.
    Status(u16),
    /// Closes the connection without an answer.
    HangUp,
    /// Closes the connection after this many bytes of the body.
    Cut(u64),
    /// Sends zeros in place of the body.
    Corrupt,
    IgnoreRange,
    /// Leaves out the hub's own headers from a refusal, as mirrors do.
    Bare,
}

#[derive(Default)]
struct State {
    storage: String,
    /// By name as in a file's URL: `owner/name` or `datasets/owner/name`.
    repositories: HashMap<String, Repository>,
    renamed: HashMap<String, String>,
    blobs: HashMap<String, PathBuf>,
    faults: VecDeque<(String, Fault)>,
    requests: Vec<Request>,
}

#[derive(Default)]
struct Repository {
    gated: bool,
    branches: HashMap<String, String>,
    /// The size and SHA-256 of each commit's files.
    commits: HashMap<String, BTreeMap<String, (u64, String)>>,
}

struct Reply {
    status: u16,
    headers: Vec<(&'static str, String)>,
    length: u64,
    body: Box<dyn Read>,
}

impl MockHub {
    pub fn start() -> MockHub {
        let state = Arc::new(Mutex::new(State::default()));
        let [endpoint, storage] = [false, true].map(|to_storage| {
            let listener = TcpListener::bind("127.0.0.1:0").unwrap();
            let (address, state) = (listener.local_addr().unwrap(), state.clone());
            thread::spawn(move || {
                for stream in listener.incoming().flatten() {
                    let state = state.clone();
                    thread::spawn(move || serve(stream, to_storage, &state).ok());
                }
            });
            format!("http://{address}")
        });
        state.lock().unwrap().storage = storage.replace("127.0.0.1", "localhost");
        MockHub { state, endpoint, home: TempDir::new().unwrap() }
    }

    /// Points a client at this hub and a cache that starts empty, and hides the user's own settings.
    pub fn variables(&self) -> Vec<(&'static str, String)> {
        let inside = |name: &str| self.home.path().join(name).display().to_string();
        let mut variables = vec![
            ("HF_ENDPOINT", self.endpoint.clone()),
            ("HF_HOME", inside("")),
            ("HF_HUB_CACHE", inside("hub")),
            ("HF_TOKEN_PATH", inside("token")),
            ("NO_PROXY", "127.0.0.1,localhost".to_owned()),
        ];
        let unset = ["HF_TOKEN", "HUGGING_FACE_HUB_TOKEN", "HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE"];
        variables.extend(unset.map(|name| (name, String::new())));
        variables
    }

    pub fn cache(&self) -> PathBuf {
        self.home.path().join("hub")
    }

    /// Makes `folder`, which must stay as it is, the newest commit of `main`, and returns that commit.
    pub fn publish(&self, kind: Kind, name: &str, folder: &Path) -> String {
        self.publish_on("main", kind, name, folder)
    }

    pub fn publish_on(&self, branch: &str, kind: Kind, name: &str, folder: &Path) -> String {
        let mut state = self.state.lock().unwrap();
        let mut files = BTreeMap::new();
        for file in WalkDir::new(folder).into_iter().map(|entry| entry.unwrap().into_path()).filter(|p| p.is_file()) {
            let bytes = fs::read(&file).unwrap();
            let hash = sha256(&bytes);
            files.insert(file.strip_prefix(folder).unwrap().display().to_string(), (bytes.len() as u64, hash.clone()));
            state.blobs.insert(hash, file);
        }
        let commit = sha256(format!("{files:?}").as_bytes())[..40].to_owned();
        let name = if kind == Kind::Dataset { format!("datasets/{name}") } else { name.to_owned() };
        let repository = state.repositories.entry(name).or_default();
        repository.branches.insert(branch.to_owned(), commit.clone());
        repository.commits.insert(commit.clone(), files);
        commit
    }

    /// From now on the model's files need [`TOKEN`].
    pub fn gate(&self, model: &str) {
        self.state.lock().unwrap().repositories.get_mut(model).unwrap().gated = true;
    }

    /// Redirects a repository's old name to its new one.
    pub fn rename(&self, old: &str, new: &str) {
        self.state.lock().unwrap().renamed.insert(format!("/{old}/"), format!("/{new}/"));
    }

    /// Spoils the next `times` requests whose `METHOD /target` holds `part`. The storage host's are `/blobs/SHA256`.
    pub fn fail(&self, part: &str, times: usize, fault: Fault) {
        self.state.lock().unwrap().faults.extend(vec![(part.to_owned(), fault); times]);
    }

    /// The requests since the last call.
    pub fn requests(&self) -> Vec<Request> {
        std::mem::take(&mut self.state.lock().unwrap().requests)
    }
}

pub fn sha256(bytes: &[u8]) -> String {
    Sha256::digest(bytes).iter().map(|byte| format!("{byte:02x}")).collect()
}

fn serve(mut stream: TcpStream, to_storage: bool, state: &Mutex<State>) -> io::Result<()> {
    let lines: Vec<String> =
        BufReader::new(&stream).lines().map_while(Result::ok).take_while(|l| !l.is_empty()).collect();
    let header = |name: &str| {
        let mut headers = lines.iter().filter_map(|line| line.split_once(": "));
        headers.find(|(key, _)| key.eq_ignore_ascii_case(name)).map(|(_, value)| value)
    };
    let Some(first) = lines.first() else { return Ok(()) };
    let words: Vec<&str> = first.split(' ').collect();
    let mut request = Request {
        to_storage,
        method: words[0].to_owned(),
        target: words[1].to_owned(),
        token: header("authorization").map(|value| value.trim_start_matches("Bearer ").to_owned()),
        from: header("range").and_then(|range| range.strip_prefix("bytes=")?.strip_suffix('-')?.parse().ok()),
    };

    let mut state = state.lock().unwrap();
    state.requests.push(request.clone());
    let due = state.faults.iter().position(|(part, _)| first.contains(part));
    let fault = due.and_then(|index| state.faults.remove(index)).map(|(_, fault)| fault);
    if let Some(Fault::IgnoreRange) = fault {
        request.from = None;
    }
    let mut reply = state.answer(&request);
    drop(state);
    match fault {
        Some(Fault::HangUp) => return Ok(()),
        Some(Fault::Status(status)) => reply = Reply::new(status, "").with("RateLimit", "\"api\";r=0;t=0"),
        Some(Fault::Cut(bytes)) => reply.body = Box::new(reply.body.take(bytes)),
        Some(Fault::Corrupt) => reply.body = Box::new(io::repeat(0).take(reply.length)),
        Some(Fault::Bare) if reply.status >= 400 => reply.headers.clear(),
        _ => {}
    }

    let headers: String = reply.headers.iter().map(|(name, value)| format!("{name}: {value}\r\n")).collect();
    let Reply { status, length, .. } = reply;
    let head = format!("HTTP/1.1 {status} Mock\r\nContent-Length: {length}\r\nConnection: close\r\n{headers}\r\n");
    stream.write_all(head.as_bytes())?;
    if request.method == "GET" {
        io::copy(&mut reply.body, &mut stream)?;
    }
    Ok(())
}

impl State {
    fn answer(&self, request: &Request) -> Reply {
        let Request { target, token, .. } = request;
        if let Some((_, hash)) = target.split_once("/blobs/") {
            return self.blob(hash, request);
        }
        if token.as_deref().is_some_and(|token| token != TOKEN && token != OTHER_TOKEN) {
            return Reply::new(401, "").with("X-Error-Message", "Invalid credentials in Authorization header");
        }
        if target == "/api/whoami-v2" {
            return Reply::new(if token.is_some() { 200 } else { 401 }, "{}");
        }
        if let Some((old, new)) = self.renamed.iter().find(|(old, _)| target.contains(*old)) {
            return Reply::new(307, "moved").with("Location", target.replacen(old, new, 1));
        }

        let (route, query) = target.split_once('?').unwrap_or((target, ""));
        let (name, revision, path) = match route.strip_prefix("/api/") {
            Some(api) => {
                let (name, revision) = api.trim_start_matches("models/").split_once("/tree/").unwrap_or_default();
                (name, revision, None)
            }
            None => {
                let (name, rest) = route[1..].split_once("/resolve/").unwrap_or_default();
                let (revision, path) = rest.split_once('/').unwrap_or_default();
                (name, revision, Some(percent_decode_str(path).decode_utf8_lossy()))
            }
        };
        let Some(repository) = self.repositories.get(name) else {
            return if token.is_some() { Reply::refusal(404, "RepoNotFound") } else { Reply::new(401, "") };
        };
        let revision = percent_decode_str(revision).decode_utf8_lossy().into_owned();
        let commit = repository.branches.get(&revision).unwrap_or(&revision);
        let Some(files) = repository.commits.get(commit) else { return Reply::refusal(404, "RevisionNotFound") };
        let Some(path) = path else { return listing(files, route, query) };
        if repository.gated && token.as_deref() != Some(TOKEN) {
            return Reply::refusal(if token.is_some() { 403 } else { 401 }, "GatedRepo");
        }
        let reply = match files.get(&*path) {
            None => Reply::refusal(404, "EntryNotFound"),
            Some((..LARGE, hash)) => Reply::new(307, "moved").with("Location", format!("/api/blobs/{hash}")),
            Some((size, hash)) => Reply::new(302, "moved")
                .with("Location", format!("{}/blobs/{hash}", self.storage))
                .with("X-Linked-Etag", format!("\"{hash}\""))
                .with("X-Linked-Size", size),
        };
        reply.with("X-Repo-Commit", commit)
    }

    fn blob(&self, hash: &str, request: &Request) -> Reply {
        let mut file = File::open(&self.blobs[hash]).unwrap();
        let size = file.metadata().unwrap().len();
        let from = file.seek(SeekFrom::Start(request.from.unwrap_or(0))).unwrap();
        let reply = match request.from {
            None => Reply::new(200, ""),
            Some(_) if from >= size => return Reply::new(416, ""),
            Some(_) => Reply::new(206, "").with("Content-Range", format!("bytes {from}-{}/{size}", size - 1)),
        };
        let reply = Reply { length: size - from, body: Box::new(file), ..reply };
        reply.with("ETag", format!("W/\"{}\"", &hash[..40]))
    }
}

fn listing(files: &BTreeMap<String, (u64, String)>, route: &str, query: &str) -> Reply {
    let mut entries = BTreeMap::new();
    for (path, (size, hash)) in files {
        let mut entry = json!({"type": "file", "path": path, "size": size, "oid": hash[..40]});
        if *size >= LARGE {
            entry["lfs"] = json!({"oid": hash, "size": size, "pointerSize": 130});
        }
        entries.insert(path.as_str(), entry);
        for folder in path.match_indices('/').map(|(end, _)| &path[..end]) {
            entries.insert(folder, json!({"type": "directory", "path": folder, "size": 0, "oid": "0".repeat(40)}));
        }
    }
    entries.retain(|path, _| query.contains("recursive=true") || !path.contains('/'));
    let (query, start) = query.split_once("&cursor=").map_or((query, 0), |(rest, n)| (rest, n.parse().unwrap()));
    let page: Vec<_> = entries.values().skip(start).take(PAGE).collect();
    let reply = Reply::new(200, &json!(page).to_string());
    match start + PAGE {
        next if next < entries.len() => reply.with("Link", format!("<{route}?{query}&cursor={next}>; rel=\"next\"")),
        _ => reply,
    }
}

impl Reply {
    fn new(status: u16, body: &str) -> Reply {
        Reply {
            status,
            headers: Vec::new(),
            length: body.len() as u64,
            body: Box::new(io::Cursor::new(body.to_owned())),
        }
    }

    fn refusal(status: u16, code: &str) -> Reply {
        Reply::new(status, "").with("X-Error-Code", code)
    }

    fn with(mut self, name: &'static str, value: impl ToString) -> Reply {
        self.headers.push((name, value.to_string()));
        self
    }
}
