//! The client against a hub on the loopback interface.

use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;
use std::sync::Arc;
use std::time::Duration;

use serde_json::json;
use sha2::{Digest, Sha256};
use tempfile::TempDir;

use super::*;

const OLD: &str = "1111111111111111111111111111111111111111";
const NEW: &str = "2222222222222222222222222222222222222222";
const FILES: [(&str, &str, &str); 7] = [
    (OLD, "config.json", "old config"),
    (OLD, "weights", "old weights"),
    (OLD, "same", "unchanged"),
    (OLD, "more/a b.txt", "nested"),
    (NEW, "config.json", "new config"),
    (NEW, "weights", "new weights"),
    (NEW, "same", "unchanged"),
];

#[derive(Default)]
struct State {
    main: &'static str,
    /// Each request's lines.
    requests: Vec<Vec<String>>,
    /// Replies that come, once each, in place of the true ones to requests that start so.
    faults: Vec<(&'static str, String)>,
}

struct Hub {
    address: String,
    state: Arc<Mutex<State>>,
    home: TempDir,
}

fn answer(state: &mut State, request: &[String]) -> String {
    if let Some(at) = state.faults.iter().position(|(start, _)| request[0].starts_with(start)) {
        return state.faults.remove(at).1;
    }
    let path = request[0].split(' ').nth(1).unwrap().replace("%20", " ");
    let commit = |revision| match revision {
        "main" => Some(state.main),
        "refs%2Fpr%2F1" => Some(NEW),
        _ => [OLD, NEW].into_iter().find(|commit| *commit == revision),
    };
    let missing = |reason: &str| format!("404 X\r\nx-error-code: {reason}\r\n\r\n");
    if let Some(revision) = path.strip_prefix("/api/models/me/tiny/revision/") {
        let files = FILES.iter().filter(|file| Some(file.0) == commit(revision));
        let siblings: Vec<_> = files.map(|file| json!({"rfilename": file.1})).collect();
        return format!("200 X\r\n\r\n{}", json!({"sha": commit(revision), "siblings": siblings}));
    }
    let Some(rest) = path.strip_prefix("/me/tiny/resolve/") else { return missing("RepoNotFound") };
    let (revision, name) = rest.split_once('/').unwrap();
    let Some(commit) = commit(revision) else { return missing("RevisionNotFound") };
    let Some((.., text)) = FILES.iter().find(|file| (file.0, file.1) == (commit, name)) else {
        return missing(&format!("EntryNotFound\r\nx-repo-commit: {commit}"));
    };
    let from = request.iter().find_map(|line| line.strip_prefix("Range: bytes=")?.strip_suffix('-'));
    let (code, rest) = from.map_or((200, *text), |from| (206, &text[from.parse().unwrap()..]));
    format!(
        "{code} X\r\nx-repo-commit: {commit}\r\nx-linked-etag: \"{:x}\"\r\ncontent-length: {}\r\n\r\n{}",
        Sha256::digest(text),
        rest.len(),
        if request[0].starts_with("GET") { rest } else { "" }
    )
}

impl Hub {
    fn new() -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let address = format!("http://{}", listener.local_addr().unwrap());
        let state = Arc::new(Mutex::new(State { main: OLD, ..State::default() }));
        let shared = state.clone();
        std::thread::spawn(move || {
            for mut stream in listener.incoming().flatten() {
                let lines = BufReader::new(&stream).lines().map(Result::unwrap);
                let request: Vec<_> = lines.take_while(|line| !line.is_empty()).collect();
                let mut state = shared.lock().unwrap();
                let reply = answer(&mut state, &request);
                state.requests.push(request);
                write!(stream, "HTTP/1.1 {reply}").ok();
            }
        });
        Self { address, state, home: TempDir::new().unwrap() }
    }

    fn open_with(&self, name: &str, more: &[(&str, &str)]) -> Repository {
        let usual = [("HF_HOME", self.home.path().to_str().unwrap()), ("HF_ENDPOINT", &self.address)];
        let mut repository = Repository::new(name, Kind::Model, variables(&[more, &usual].concat())).unwrap();
        repository.client.pause = Duration::ZERO;
        repository
    }

    fn open(&self, name: &str) -> Repository {
        self.open_with(name, &[])
    }

    fn fail(&self, start: &'static str, reply: &str) {
        self.state.lock().unwrap().faults.push((start, reply.into()));
    }

    /// Those since the last call.
    fn requests(&self) -> Vec<String> {
        self.state.lock().unwrap().requests.drain(..).map(|lines| lines.join("\n")).collect()
    }

    fn gets(&self) -> usize {
        self.requests().iter().filter(|request| request.starts_with("GET")).count()
    }

    fn cached(&self, name: &str) -> PathBuf {
        self.home.path().join("hub/models--me--tiny").join(name)
    }
}

fn variables<'a>(pairs: &'a [(&str, &str)]) -> impl Fn(&str) -> Option<String> + 'a {
    |name| pairs.iter().find(|pair| pair.0 == name).map(|pair| pair.1.to_owned())
}

/// The file's text, `absent`, or the error.
fn read(repository: &Repository, name: &str) -> String {
    match repository.file(name) {
        Ok(path) => path.map_or("absent".into(), |path| std::fs::read_to_string(path).unwrap()),
        Err(error) => error.to_string(),
    }
}

#[test]
fn what_is_cached_needs_no_network() {
    let hub = Hub::new();
    let offline = hub.open_with("me/tiny", &[("TRANSFORMERS_OFFLINE", "1")]);
    assert!(read(&offline, "config.json").ends_with("not cached either, and TRANSFORMERS_OFFLINE is set"));
    let tiny = hub.open("me/tiny");
    for requests in [6, 0] {
        let texts = ["config.json", "more/a b.txt", "merges.txt"].map(|name| read(&tiny, name));
        assert_eq!(texts, ["old config", "nested", "absent"]);
        assert_eq!(tiny.names_in("more").unwrap(), ["more/a b.txt"]);
        assert_eq!((tiny.commit().unwrap().as_str(), hub.requests().len()), (OLD, requests));
    }
    assert_eq!(read(&offline, "config.json"), "old config");
    assert_eq!(
        read(&hub.open("me/other"), "config.json"),
        "me/other: no such folder, and the hub has no model of this name"
    );
}

#[test]
fn ranks_download_a_file_once_between_them_into_pythons_layout() {
    let hub = Hub::new();
    std::thread::scope(|scope| {
        for _ in 0..8 {
            scope.spawn(|| assert_eq!(read(&hub.open("me/tiny"), "weights"), "old weights"));
        }
    });
    assert_eq!(hub.gets(), 1);
    let etag = format!("{:x}", Sha256::digest("old weights"));
    let link = hub.cached(&format!("snapshots/{OLD}/weights")).read_link().unwrap();
    assert_eq!(link, Path::new("../../blobs").join(&etag));
    assert_eq!(names_under(&hub.cached("blobs")).unwrap(), [etag.as_str()]);
    assert_eq!(std::fs::read_to_string(hub.cached("refs/main")).unwrap(), OLD);
    assert!(hub.home.path().join(format!("hub/.locks/models--me--tiny/{etag}.lock")).exists());
}

#[test]
fn all_files_are_of_one_commit_whatever_moves() {
    let hub = Hub::new();
    assert_eq!(read(&hub.open("me/tiny"), "config.json"), "old config");
    hub.state.lock().unwrap().main = NEW;
    assert_eq!(read(&hub.open("me/tiny"), "weights"), "old weights");
    assert_eq!(std::fs::read_to_string(hub.cached("refs/main")).unwrap(), OLD);
    std::fs::write(hub.cached("refs/main"), NEW).unwrap();
    assert_eq!(read(&hub.open("me/tiny"), "more/a b.txt"), "nested");
}

#[test]
fn a_revision_can_be_named_and_unchanged_files_are_shared() {
    let hub = Hub::new();
    let (old, new) = (hub.open(&format!("me/tiny@{OLD}")), hub.open("me/tiny@refs/pr/1"));
    assert_eq!([read(&old, "weights"), read(&new, "weights")], ["old weights", "new weights"]);
    assert_eq!([read(&old, "same"), read(&new, "same")], ["unchanged"; 2]);
    assert_eq!((hub.gets(), new.commit().unwrap().as_str()), (3, NEW));
    assert!(hub.cached("refs/refs/pr/1").exists() && !hub.cached("refs/main").exists());
    let offline = hub.open_with(&format!("me/tiny@{OLD}"), &[("HF_HUB_OFFLINE", "1")]);
    assert_eq!(read(&offline, "weights"), "old weights");
    assert_eq!(
        read(&hub.open("me/tiny@v2"), "weights"),
        "me/tiny@v2: the model has no branch, tag or commit `v2`"
    );
}

#[test]
fn only_the_hubs_own_word_marks_a_file_as_absent() {
    let hub = Hub::new();
    let tiny = hub.open("me/tiny");
    hub.fail("HEAD", "404 X\r\n\r\n");
    hub.fail("GET /api", "404 X\r\n\r\n");
    assert_eq!([read(&tiny, "same"), read(&tiny, "same")], ["absent", "unchanged"]);
    hub.fail("HEAD", "404 X\r\n\r\n");
    assert_eq!(read(&tiny, "weights"), "old weights");
    hub.fail("GET", "404 X\r\n\r\n");
    assert!(read(&tiny, "config.json").contains("HTTP 404"));
    assert_eq!(read(&tiny, "config.json"), "old config");
    assert!(!hub.cached(".no_exist").exists());
    assert_eq!(read(&hub.open("me/tiny@refs/pr/1"), "merges.txt"), "absent");
    assert!(hub.cached(&format!(".no_exist/{NEW}/merges.txt")).exists());
}

#[test]
fn passing_failures_are_retried_and_a_transfer_goes_on_from_where_it_stopped() {
    let hub = Hub::new();
    let tiny = hub.open("me/tiny");
    ["429 X\r\nretry-after: 0\r\n\r\n", "503 X\r\n\r\n", ""].iter().for_each(|reply| hub.fail("HEAD", reply));
    // A byte at a time takes more attempts than are allowed without progress.
    for (at, byte) in "old weigh".chars().enumerate() {
        hub.fail("GET", &format!("{} X\r\ncontent-length: 9\r\n\r\n{byte}", if at == 0 { 200 } else { 206 }));
    }
    (0..6).for_each(|_| hub.fail("GET", "500 X\r\n\r\n"));
    assert_eq!(
        read(&tiny, "weights"),
        "me/tiny: no such folder, and weights could not be downloaded: the hub answered HTTP 500"
    );
    hub.requests();
    assert_eq!(read(&tiny, "weights"), "old weights");
    assert!(hub.requests()[1].contains("Range: bytes=9-"));
}

#[test]
fn a_file_of_another_size_or_checksum_is_not_kept() {
    let hub = Hub::new();
    let tiny = hub.open("me/tiny");
    for text in ["odd weights", "old weights and more"] {
        hub.fail("GET", &format!("200 X\r\n\r\n{text}"));
        assert!(read(&tiny, "weights").contains("does not have the size or the checksum"));
    }
    hub.fail("GET", "200 X\r\n\r\nold");
    assert_eq!(read(&tiny, "weights"), "old weights");
}

#[test]
fn the_token_goes_to_the_hub_alone() {
    let (hub, store) = (Hub::new(), Hub::new());
    hub.fail("HEAD", "401 X\r\n\r\n");
    assert!(read(&hub.open("me/tiny"), "weights").contains("set HF_TOKEN"));
    hub.requests();
    hub.fail("HEAD", &format!("307 X\r\nlocation: /me/tiny/resolve/{OLD}/weights\r\n\r\n"));
    hub.fail("GET", &format!("302 X\r\nlocation: {}/me/tiny/resolve/main/weights\r\n\r\n", store.address));
    assert_eq!(read(&hub.open_with("me/tiny", &[("HF_TOKEN", "key\n")]), "weights"), "old weights");
    let has_token =
        |hub: &Hub| hub.requests().iter().map(|text| text.contains("Bearer key")).collect::<Vec<_>>();
    assert_eq!((has_token(&hub), has_token(&store)), (vec![true; 3], vec![false]));
}

#[test]
fn pythons_variables_are_read_and_expanded() {
    let folder = TempDir::new().unwrap();
    let root = ("ROOT", folder.path().to_str().unwrap());
    let settings = |pairs: &[(&str, &str)]| Settings::new(variables(&[pairs, &[root]].concat())).unwrap();
    assert_eq!(settings(&[("HF_HOME", "~/hf")]).cache, std::env::home_dir().unwrap().join("hf/hub"));
    assert_eq!(settings(&[("HUGGINGFACE_HUB_CACHE", "${ROOT}/a")]).cache, folder.path().join("a"));
    let both = [("HUGGINGFACE_HUB_CACHE", "a"), ("HF_HUB_CACHE", "$ROOT/b")];
    assert_eq!(settings(&both).cache, folder.path().join("b"));

    std::fs::write(folder.path().join("token"), "saved\n").unwrap();
    std::fs::write(folder.path().join("other"), "named").unwrap();
    let token = |more| settings(&[("HF_HOME", "$ROOT"), more]).token;
    assert_eq!(token(("HF_TOKEN", "")).unwrap(), "saved");
    assert_eq!(token(("HF_TOKEN_PATH", "$ROOT/other")).unwrap(), "named");
    assert_eq!(token(("HF_HUB_DISABLE_IMPLICIT_TOKEN", "TRUE")), None);
}

#[test]
fn each_scheme_has_its_proxy_and_exempt_hosts_have_none() {
    let pairs = [
        ("HF_HOME", "unused"),
        ("ALL_PROXY", "all"),
        ("HTTPS_PROXY", "secure"),
        ("no_proxy", "Inside.test, .lab.test,port.test:81"),
    ];
    let proxies = Settings::new(variables(&pairs)).unwrap().proxies;
    let proxy = |url: &str| proxies.of(&url.parse().unwrap()).unwrap_or("none");
    assert_eq!(
        ["https://a.test", "http://a.test", "http://notinside.test"].map(proxy),
        ["secure", "all", "all"]
    );
    assert_eq!(["https://inside.test", "http://a.inside.test", "http://a.lab.test"].map(proxy), ["none"; 3]);
    assert_eq!(["http://port.test:81", "http://port.test"].map(proxy), ["none", "all"]);

    let (hub, proxy) = (Hub::new(), Hub::new());
    let through = |exempt| hub.open_with("me/tiny", &[("HTTP_PROXY", &proxy.address), ("NO_PROXY", exempt)]);
    assert_eq!(read(&through("127.0.0.1"), "weights"), "old weights");
    assert!(proxy.requests().is_empty());
    read(&through(""), "same");
    assert!(proxy.requests()[0].starts_with(&format!("HEAD {}/me/tiny", hub.address)));
}

#[test]
fn paths_are_not_ids() {
    assert!(["gpt2", "Qwen/Qwen3-0.6B", "a/b@step1000", "a/b@refs/pr/1"].into_iter().all(is_id));
    assert!(!["", "./model", "/model", "a/b/c", "../a", "a/", "a b", "a@", "a@../b"].into_iter().any(is_id));
}
