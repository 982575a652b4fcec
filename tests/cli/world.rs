//! A scratch folder and a mock hub, in which to run the program as a user does.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Output, Stdio};
use std::thread::sleep;
use std::time::Duration;

use kern_train::data::npy;
use serde_json::Value;
use tempfile::TempDir;
use walkdir::WalkDir;

use crate::mock_hub::MockHub;

pub const PROGRAM: &str = env!("CARGO_BIN_EXE_kern-train");

/// Two stages of 2 epochs: 8 steps on `en.jsonl`, then 12 with `hi.jsonl` too.
pub const RECIPE: &str = "model = 'model'\nmax_tokens = 12\nbatch = 4\nepochs = 2\nlr = 1e-2\nrank = 4
[[stage]]\nname = 'english'\ndata = 'en=en.jsonl'
[[stage]]\nname = 'mixed'\ndata = ['en=en.jsonl', 'hi=hi.jsonl']\n";
pub const TRAIN: &str = "--device cpu --recipe two.toml";

pub fn fixture(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures").join(name)
}

/// A working folder, and a hub that starts empty.
pub struct World {
    pub folder: TempDir,
    pub hub: MockHub,
}

impl World {
    pub fn new() -> Self {
        Self { folder: TempDir::new().unwrap(), hub: MockHub::start() }
    }

    /// With that family's tiny model in `model`, [`RECIPE`] in `two.toml`, its data, and `texts.txt` to encode.
    pub fn with_model(family: &str) -> Self {
        let (world, rows) = (Self::new(), fs::read_to_string(fixture("triplets.jsonl")).unwrap());
        let rows: Vec<&str> = rows.lines().collect();
        world.copy(fixture(family).join("model"), "model");
        world.write("two.toml", RECIPE);
        world.write("en.jsonl", &rows[..16].join("\n"));
        world.write("hi.jsonl", &rows[16..].join("\n"));
        world.write("texts.txt", "tea\nwhere is the river?\nदिल्ली भारत की राजधानी है।\n12345 bees fly home to the hive");
        world
    }

    pub fn path(&self, name: &str) -> PathBuf {
        let path = self.folder.path().join(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        path
    }

    pub fn write(&self, name: &str, text: &str) {
        fs::write(self.path(name), text).unwrap();
    }

    pub fn read(&self, name: &str) -> String {
        fs::read_to_string(self.path(name)).unwrap()
    }

    pub fn read_json(&self, name: &str) -> Value {
        serde_json::from_str(&self.read(name)).unwrap()
    }

    /// Sets one key of a JSON file.
    pub fn set(&self, name: &str, key: &str, value: Value) {
        let mut json = self.read_json(name);
        json[key] = value;
        self.write(name, &json.to_string());
    }

    /// Every file under `folder`, by its path from there.
    pub fn files(&self, folder: impl AsRef<Path>) -> BTreeMap<String, Vec<u8>> {
        let root = self.folder.path().join(folder);
        let files = WalkDir::new(&root).into_iter().flatten().map(|entry| entry.into_path()).filter(|p| p.is_file());
        files.map(|file| (file.strip_prefix(&root).unwrap().display().to_string(), fs::read(file).unwrap())).collect()
    }

    pub fn copy(&self, from: impl AsRef<Path>, to: &str) {
        for (name, bytes) in self.files(from) {
            fs::write(self.path(&format!("{to}/{name}")), bytes).unwrap();
        }
    }

    /// `line` is split at spaces.
    pub fn command(&self, line: &str) -> Command {
        let mut command = Command::new(PROGRAM);
        command.args(line.split(' ')).current_dir(&self.folder).envs(self.hub.variables());
        command
    }

    pub fn start(&self, line: &str) -> Background {
        Background::start(&mut self.command(line))
    }

    pub fn run(&self, line: &str) -> Output {
        self.command(line).output().unwrap()
    }

    /// Stdout and stderr of a command that must succeed.
    #[track_caller]
    pub fn succeeds(&self, line: &str) -> (String, String) {
        let output = self.run(line);
        let stderr = String::from_utf8(output.stderr).unwrap();
        assert!(output.status.success(), "{line}: {stderr}");
        (String::from_utf8(output.stdout).unwrap(), stderr)
    }

    pub fn json(&self, line: &str) -> Vec<Value> {
        self.succeeds(&format!("{line} --json")).0.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
    }

    /// Stderr of a command that must fail with this cause and a fix.
    #[track_caller]
    pub fn fails(&self, line: &str, cause: &str) -> String {
        let output = self.run(line);
        let stderr = String::from_utf8(output.stderr).unwrap();
        assert!(output.status.code() == Some(1) && output.stdout.is_empty(), "{line}: {stderr}");
        assert!(stderr.contains(cause) && stderr.contains("fix: "), "{line}: no {cause:?} in {stderr}");
        stderr
    }

    /// The vectors of `texts.txt` as queries, then as documents. `model` may have flags after it.
    #[track_caller]
    pub fn vectors(&self, model: &str) -> Vec<f32> {
        let encode = |role| {
            self.succeeds(&format!("encode {model} texts.txt --device cpu --prompt {role} --out vectors.npy"));
            let mut file = npy::Reader::open(&self.path("vectors.npy")).unwrap();
            file.read(file.rows).unwrap()
        };
        ["query", "document"].map(encode).concat()
    }

    pub fn log(&self, run: &str) -> Vec<Value> {
        self.read(&format!("{run}/metrics.jsonl")).lines().map(|line| serde_json::from_str(line).unwrap()).collect()
    }

    /// A run's files, with the times taken out of its log. Of its event file, only the records' lengths are left.
    pub fn outcome(&self, run: &str) -> BTreeMap<String, Vec<u8>> {
        let (mut files, mut log) = (self.files(run), self.log(run));
        log.iter_mut().for_each(|line| line["seconds"] = Value::Null);
        files.insert("metrics.jsonl".into(), serde_json::to_vec(&log).unwrap());
        let names = Vec::from_iter(files.keys().filter(|name| name.contains("tfevents")).cloned());
        let (events, mut lengths) = (Vec::from_iter(names.iter().flat_map(|it| files.remove(it).unwrap())), Vec::new());
        let mut rest = &events[..];
        while let Some(length) = rest.first_chunk() {
            lengths.extend(length);
            rest = &rest[16 + usize::from_le_bytes(*length)..];
        }
        assert_eq!(lengths.len() / 8, 2 + log.len(), "two records open the file, and each step has one");
        files.insert("tensorboard".into(), lengths);
        files
    }
}

/// A job in the background, which does not outlive its test.
pub struct Background(Child);

#[derive(Debug)]
#[allow(dead_code, reason = "the tests of ranks read the rest")]
pub struct End {
    pub code: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

impl Background {
    pub fn start(command: &mut Command) -> Self {
        Self(command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap())
    }

    pub fn is_running(&mut self) -> bool {
        self.0.try_wait().unwrap().is_none()
    }

    /// Waits until `run` has logged more than `steps`, or the job has ended.
    pub fn after(mut self, world: &World, steps: usize) -> Self {
        let log = world.folder.path().join("run/metrics.jsonl");
        while self.is_running() && fs::read_to_string(&log).unwrap_or_default().lines().count() <= steps {
            sleep(Duration::from_millis(1));
        }
        self
    }

    pub fn send(&mut self, signal: i32) {
        if self.is_running() {
            // SAFETY: the call takes no pointer, and the id is our child's until it has been waited for.
            assert_eq!(unsafe { libc::kill(self.0.id() as i32, signal) }, 0);
        }
    }

    /// Returns its stderr.
    pub fn stop(mut self, signal: i32) -> String {
        self.send(signal);
        self.end().stderr
    }

    /// Waits for it, and for all that share its stderr. Its stdout must fit in a pipe.
    pub fn end(mut self) -> End {
        let stderr = std::io::read_to_string(self.0.stderr.take().unwrap()).unwrap();
        let stdout = std::io::read_to_string(self.0.stdout.take().unwrap()).unwrap();
        End { code: self.0.wait().unwrap().code(), stdout, stderr }
    }
}

impl Drop for Background {
    fn drop(&mut self) {
        self.send(libc::SIGKILL);
        self.0.wait().unwrap();
    }
}

/// ‖actual − expected‖ / ‖expected‖
pub fn distance(actual: &[f32], expected: &[f32]) -> f32 {
    assert_eq!(actual.len(), expected.len());
    let squares: f32 = actual.iter().zip(expected).map(|(a, b)| (a - b).powi(2)).sum();
    (squares / expected.iter().map(|x| x * x).sum::<f32>()).sqrt()
}
