//! The hub client against the mock hub.

use std::fs;
use std::path::Path;
use std::process::Command;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use kern_train::hub::{Client, Entry, Kind, Repo, Settings, is_missing};
use tempfile::TempDir;

use crate::mock_hub::{Fault, MockHub, OTHER_TOKEN, TOKEN, sha256};

const NAME: &str = "owner/model";
const WEIGHTS: &str = "model.safetensors";
const ODD_NAME: &str = "data/हिन्दी #1 50%.json";
const OFFLINE: &[(&str, &str)] = &[("HF_HUB_OFFLINE", "1")];

fn weights() -> Vec<u8> {
    (0..25_000u32).flat_map(u32::to_le_bytes).collect()
}

fn folder(files: &[(&str, &[u8])]) -> TempDir {
    let folder = TempDir::new().unwrap();
    for (path, bytes) in files {
        let path = folder.path().join(path);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, bytes).unwrap();
    }
    folder
}

/// A hub with one model.
struct World {
    hub: MockHub,
    commit: String,
    files: TempDir,
}

impl World {
    fn new() -> World {
        let files = folder(&[
            (".gitattributes", b"*"),
            ("1_Pooling/config.json", b"pooling"),
            ("config.json", b"config"),
            (ODD_NAME, b"odd"),
            ("empty", b""),
            (WEIGHTS, &weights()),
        ]);
        let hub = MockHub::start();
        World { commit: hub.publish(Kind::Model, NAME, files.path()), hub, files }
    }

    fn client(&self, extra: &[(&str, &str)]) -> Arc<Client> {
        let variables = self.hub.variables();
        let mut settings = Settings::from_variables(|name| {
            let all = variables.iter().map(|(key, value)| (*key, value.as_str()));
            extra.iter().copied().chain(all).find(|(key, _)| *key == name).map(|(_, value)| value.to_owned())
        });
        settings.first_wait = Duration::ZERO;
        Arc::new(Client::new(settings))
    }

    /// Opens the model as a new process would.
    fn open(&self, extra: &[(&str, &str)], revision: Option<&str>) -> Result<Repo> {
        Repo::open_with(&self.client(extra), Kind::Model, NAME, revision)
    }

    fn repo(&self) -> Repo {
        self.open(&[], None).unwrap()
    }

    /// Where each request to the storage host began.
    fn downloads(&self) -> Vec<u64> {
        self.hub.requests().iter().filter(|request| request.to_storage).map(|r| r.from.unwrap_or(0)).collect()
    }

    fn leave_partial(&self, bytes: &[u8]) {
        let blobs = self.hub.cache().join("models--owner--model/blobs");
        fs::create_dir_all(&blobs).unwrap();
        fs::write(blobs.join(format!("{}.incomplete", sha256(&weights()))), bytes).unwrap();
    }
}

fn read(repo: &Repo, path: &str) -> Vec<u8> {
    fs::read(repo.file(path).unwrap()).unwrap()
}

/// Checks that `result` is an error with a fix and all of `words`, and tells whether it means "missing".
#[track_caller]
fn refused<T>(result: Result<T>, words: &[&str]) -> bool {
    let error = result.err().expect("an error");
    let text = format!("{error:#}");
    assert!(text.contains("\n  fix: ") && words.iter().all(|word| text.contains(word)), "{text}");
    assert!(!format!("{error:?}").contains("hf_"), "a token is in: {error:?}");
    is_missing(&error)
}

#[test]
fn files_land_in_the_standard_cache() {
    let world = World::new();
    let repo = world.repo();
    assert_eq!(repo.commit(), Some(&*world.commit));
    assert_eq!((read(&repo, WEIGHTS), read(&repo, ODD_NAME), read(&repo, "empty")), (weights(), b"odd".into(), vec![]));

    let cache = world.hub.cache().join("models--owner--model");
    let file = repo.file(WEIGHTS).unwrap();
    assert_eq!(file, cache.join("snapshots").join(&world.commit).join(WEIGHTS));
    assert_eq!(fs::read_link(file).unwrap(), Path::new("../../blobs").join(sha256(&weights())));
    assert_eq!(fs::read_to_string(cache.join("refs/main")).unwrap(), world.commit);
    assert!(world.hub.requests().iter().all(|request| !request.target.contains("/tree/")));
}

#[test]
fn a_paged_listing_equals_the_folders_and_downloads_nothing() {
    let world = World::new();
    let sizes = [("1_Pooling/config.json", 7), ("config.json", 6), (ODD_NAME, 3), ("empty", 0), (WEIGHTS, 100_000)];
    let expected = sizes.map(|(path, size)| Entry { path: path.into(), size });
    assert_eq!(world.repo().list().unwrap(), expected);
    assert!(world.downloads().is_empty());
    let local = Repo::open(Kind::Model, world.files.path().to_str().unwrap(), None).unwrap();
    assert_eq!(local.list().unwrap(), expected);
}

#[test]
fn a_folder_or_a_mistyped_path_never_reaches_the_hub() {
    let world = World::new();
    let open = |name: &Path| Repo::open_with(&world.client(&[]), Kind::Model, name.to_str().unwrap(), None);
    let repo = open(world.files.path()).unwrap();
    assert_eq!((repo.commit(), read(&repo, "config.json")), (None, b"config".into()));
    assert_eq!(repo.optional("modules.json").unwrap(), None);
    refused(repo.file("modules.json"), &["modules.json", "no such file"]);
    refused(open(&world.files.path().join(WEIGHTS)), &["is a file"]);
    for name in ["./absent", "/absent", "absent/b/c", "~/absent", "absent/", ""] {
        assert!(!refused(open(Path::new(name)), &[name, "no such folder"]));
    }
    assert!(world.hub.requests().is_empty());
}

#[test]
fn what_the_hub_lacks_is_missing() {
    let world = World::new();
    for extra in [&[][..], &[("HF_TOKEN", TOKEN)]] {
        let result = Repo::open_with(&world.client(extra), Kind::Dataset, NAME, None);
        assert!(refused(result, &[NAME, "no such repository"]));
    }
    assert!(refused(world.open(&[], Some("v9")), &["no such revision"]));
    assert!(refused(world.repo().file("modules.json"), &["owner/model/modules.json", "no such file"]));
    assert_eq!(world.repo().optional("other.json").unwrap(), None);
    // An unknown commit must not pass for a commit without the file.
    assert!(refused(world.open(&[], Some(&"0".repeat(40))).unwrap().optional("config.json"), &["no such revision"]));
}

#[test]
fn a_renamed_data_set_is_read_from_a_branch_with_slashes() {
    let (world, files) = (World::new(), folder(&[("corpus/train/0000.parquet", b"rows")]));
    world.hub.publish_on("refs/convert/parquet", Kind::Dataset, "new/set", files.path());
    world.hub.rename("old/Set", "new/set");
    for extra in [&[], OFFLINE] {
        let repo =
            Repo::open_with(&world.client(extra), Kind::Dataset, "old/Set", Some("refs/convert/parquet")).unwrap();
        assert_eq!(read(&repo, &repo.list().unwrap()[0].path), b"rows");
    }
}

#[test]
fn a_mirror_without_error_headers_works() {
    let (world, files) = (World::new(), folder(&[("adapter_config.json", b"adapter")]));
    let commit = world.hub.publish(Kind::Model, NAME, files.path());
    world.hub.fail("", 100, Fault::Bare);
    let repo = world.repo();
    assert_eq!((repo.commit(), repo.optional("config.json").unwrap()), (Some(&*commit), None));
    assert_eq!(read(&repo, "adapter_config.json"), b"adapter");
    assert!(refused(world.open(OFFLINE, None).unwrap().file("config.json"), &["no such file"]));
}

#[test]
fn a_gated_model_names_the_cause_and_the_fix() {
    let world = World::new();
    world.hub.gate(NAME);
    assert!(!refused(world.open(&[], None), &[NAME, "gated", "no token", "accept its terms", "HF_TOKEN"]));
    assert!(!refused(world.open(&[("HF_TOKEN", OTHER_TOKEN)], None), &["gated", "HF_TOKEN gives no access"]));
    for token in ["hf_expired", "hf_two\nlines"] {
        assert!(!refused(world.open(&[("HUGGING_FACE_HUB_TOKEN", token)], None), &["FACE_HUB_TOKEN is not valid"]));
    }
    assert!(!refused(world.open(&[], Some(&world.commit)).unwrap().optional("config.json"), &["gated"]));
}

#[test]
fn the_token_goes_to_the_hub_and_to_no_other_host() {
    let world = World::new();
    world.hub.gate(NAME);
    let repo = world.open(&[("HF_TOKEN", TOKEN)], None).unwrap();
    assert_eq!((read(&repo, WEIGHTS), read(&repo, "config.json")), (weights(), b"config".into()));
    let requests = world.hub.requests();
    assert!(requests.iter().any(|request| request.to_storage));
    assert!(requests.iter().all(|request| request.token.as_deref() == (!request.to_storage).then_some(TOKEN)));
}

#[test]
fn a_download_resumes_however_often_it_is_cut() {
    let world = World::new();
    world.hub.fail("GET /blobs/", 9, Fault::Cut(10_000));
    assert_eq!(read(&world.repo(), WEIGHTS), weights());
    assert_eq!(world.downloads(), (0..10).map(|cuts| cuts * 10_000).collect::<Vec<_>>());
}

#[test]
fn the_next_process_resumes_a_failed_download() {
    let world = World::new();
    world.hub.fail("GET /blobs/", 1, Fault::Cut(60_000));
    world.hub.fail("GET /blobs/", 6, Fault::HangUp);
    assert!(!refused(world.repo().file(WEIGHTS), &[WEIGHTS, "cannot reach localhost"]));
    world.hub.requests();
    assert_eq!(read(&world.repo(), WEIGHTS), weights());
    assert_eq!(world.downloads(), [60_000]);
}

#[test]
fn a_partial_file_of_any_kind_ends_as_the_right_file() {
    let cases: [(Vec<u8>, &[u64]); 3] = [(vec![7; 500], &[500, 0]), (vec![7; 200_000], &[0]), (weights(), &[])];
    for (partial, downloads) in cases {
        let world = World::new();
        world.leave_partial(&partial);
        assert_eq!(read(&world.repo(), WEIGHTS), weights());
        assert_eq!(world.downloads(), downloads);
    }
}

#[test]
fn a_server_may_ignore_the_range() {
    let world = World::new();
    world.leave_partial(&weights()[..500]);
    world.hub.fail("GET /blobs/", 1, Fault::IgnoreRange);
    assert_eq!(read(&world.repo(), WEIGHTS), weights());
    assert_eq!(world.downloads(), [500]);
}

#[test]
fn a_corrupt_download_stays_out_of_the_cache() {
    let world = World::new();
    world.hub.fail("GET /blobs/", 1, Fault::Corrupt);
    assert!(!refused(world.repo().file(WEIGHTS), &[WEIGHTS, "checksum"]));
    assert_eq!(read(&world.repo(), WEIGHTS), weights());
}

#[test]
fn a_refusal_by_the_storage_host_is_not_a_missing_file() {
    let world = World::new();
    world.hub.fail("GET /blobs/", 1, Fault::Status(404));
    assert!(!refused(world.repo().optional(WEIGHTS), &["404"]));
}

#[test]
fn passing_failures_are_retried_five_times() {
    let world = World::new();
    for part in ["HEAD", "cursor=", "GET /blobs/"] {
        for status in [429, 408, 500, 502, 504] {
            world.hub.fail(part, 1, Fault::Status(status));
        }
    }
    let repo = world.repo();
    assert_eq!((repo.list().unwrap().len(), read(&repo, WEIGHTS)), (5, weights()));
    world.hub.fail("HEAD", 6, Fault::Status(503));
    assert!(!refused(repo.optional("config.json"), &["503"]));
}

#[test]
fn a_repository_stays_at_its_commit_while_the_branch_moves() {
    let (world, newer) = (World::new(), folder(&[("config.json", b"newer"), (WEIGHTS, &weights())]));
    let old = world.repo();
    world.hub.publish(Kind::Model, NAME, newer.path());
    assert_eq!((read(&old, "config.json"), read(&old, WEIGHTS)), (b"config".into(), weights()));
    let new = world.repo();
    assert_eq!((read(&new, "config.json"), read(&new, WEIGHTS)), (b"newer".into(), weights()));
    assert_eq!(world.downloads(), [0], "the commits share their weights");
}

#[test]
fn a_cached_commit_and_offline_mode_need_no_network() {
    let world = World::new();
    let everything = |repo: Repo| (repo.optional("modules.json").unwrap(), read(&repo, WEIGHTS), repo.list().unwrap());
    let online = everything(world.repo());
    world.hub.requests();
    assert_eq!(everything(world.open(&[], Some(&world.commit)).unwrap()), online);
    assert_eq!(everything(world.open(OFFLINE, None).unwrap()), online);
    assert!(world.hub.requests().is_empty());
}

#[test]
fn offline_mode_names_what_is_not_cached() {
    let world = World::new();
    assert!(!refused(world.open(OFFLINE, None), &[NAME, "HF_HUB_OFFLINE"]));
    world.repo().file("config.json").unwrap();
    world.hub.requests();
    let repo = world.open(OFFLINE, None).unwrap();
    assert!(!refused(repo.file(WEIGHTS), &[WEIGHTS, "not cached"]));
    assert!(!refused(repo.list(), &["not cached", &world.commit]));
    assert_eq!(repo.optional("modules.json").unwrap(), None);
    assert!(world.hub.requests().is_empty());
}

#[test]
fn the_cache_serves_when_the_network_is_down() {
    let world = World::new();
    world.repo().file(WEIGHTS).unwrap();
    world.hub.requests();
    world.hub.fail("", 100, Fault::HangUp);
    let client = world.client(&[]);
    let open = || Repo::open_with(&client, Kind::Model, NAME, None).unwrap();
    assert_eq!((read(&open(), WEIGHTS), read(&open(), WEIGHTS)), (weights(), weights()));
    assert_eq!(world.hub.requests().len(), 1);
    assert!(!refused(open().optional("config.json"), &["cannot reach", "HF_HUB_OFFLINE"]));
}

#[test]
fn jobs_that_start_together_download_once() {
    let world = World::new();
    std::thread::scope(|scope| {
        for _ in 0..4 {
            scope.spawn(|| assert_eq!(read(&world.repo(), WEIGHTS), weights()));
        }
    });
    assert_eq!(world.downloads(), [0]);
}

#[test]
fn a_deleted_blob_is_fetched_again() {
    let world = World::new();
    fs::remove_file(world.repo().file(WEIGHTS).unwrap().canonicalize().unwrap()).unwrap();
    assert_eq!(read(&world.repo(), WEIGHTS), weights());
    assert!(world.repo().file(WEIGHTS).unwrap().is_symlink());
}

#[test]
fn bad_names_and_settings_are_refused() {
    let world = World::new();
    refused(world.repo().file("../../outside"), &["not a name inside"]);
    refused(world.open(&[], Some("../main")), &["not a name inside"]);
    refused(world.open(&[("HF_ENDPOINT", "no scheme")], None), &["HF_ENDPOINT"]);
    let file = world.files.path().join("empty");
    let repo = world.open(&[("HF_HUB_CACHE", file.to_str().unwrap())], None).unwrap();
    assert!(!refused(repo.file(WEIGHTS), &["cannot write", "HF_HUB_CACHE"]));
}

#[test]
#[ignore = "needs KERN_TEST_PYTHON"]
fn python_shares_the_cache_both_ways() {
    let world = World::new();
    let python = |offline: &str, code: &str| {
        let mut command = Command::new(std::env::var("KERN_TEST_PYTHON").unwrap());
        command.args(["-c", &format!("import huggingface_hub as hub\n{code}")]).envs(world.hub.variables());
        let output = command.env("HF_HUB_OFFLINE", offline).output().unwrap();
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
        String::from_utf8(output.stdout).unwrap()
    };
    let repo = world.repo();
    assert_eq!(repo.optional("modules.json").unwrap(), None);
    let file = repo.file("1_Pooling/config.json").unwrap();
    repo.list().unwrap();
    let seen = python(
        "1",
        "print(hub.hf_hub_download('owner/model', '1_Pooling/config.json'))\n\
         print(hub.try_to_load_from_cache('owner/model', 'modules.json') is hub._CACHED_NO_EXIST)\n\
         print(hub.scan_cache_dir().warnings)",
    );
    assert_eq!(seen, format!("{}\nTrue\n[]\n", file.display()));

    python("0", "hub.hf_hub_download('owner/model', 'model.safetensors')");
    assert_eq!(read(&world.open(OFFLINE, None).unwrap(), WEIGHTS), weights());
}

#[test]
#[ignore = "downloads from huggingface.co"]
fn the_real_hub_serves_models() {
    for (name, width) in [
        ("HuggingFaceTB/SmolLM2-135M", 576),
        ("sentence-transformers/all-MiniLM-L6-v2", 384),
        ("sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2", 384),
    ] {
        let repo = Repo::open(Kind::Model, name, None).unwrap();
        let config: serde_json::Value = serde_json::from_slice(&read(&repo, "config.json")).unwrap();
        assert_eq!(config["hidden_size"], width);
        assert_eq!(repo.optional("model.safetensors.index.json").unwrap(), None);
        let size = fs::metadata(repo.file(WEIGHTS).unwrap()).unwrap().len();
        assert!(repo.list().unwrap().contains(&Entry { path: WEIGHTS.into(), size }));
    }
}
