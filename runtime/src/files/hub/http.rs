//! Requests to the hub, tried again where that may help. The token goes to the endpoint alone, never to the store that
//! it redirects to.

use std::fs::File;
use std::io::{Seek, SeekFrom};
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use indicatif::{ProgressBar, ProgressStyle};
use ureq::{AgentBuilder, Proxy, Response};
use url::Url;

use super::settings::Settings;
use super::{is_commit, is_hex};

const ATTEMPTS: u32 = 7;
/// Until the hub has answered once. A mistyped folder on a machine with no network must not take long to report.
const FIRST_ATTEMPTS: u32 = 3;
const REDIRECTS: u32 = 8;
const LONGEST_PAUSE: Duration = Duration::from_secs(300);
/// A smaller file gets no progress bar.
const LARGE_BYTES: u64 = 16 << 20;

#[derive(Debug)]
pub(super) enum Failure {
    Status {
        code: u16,
        /// The hub's own name for it, such as `EntryNotFound`.
        reason: Option<String>,
        commit: Option<String>,
        retry_after: Option<Duration>,
    },
    /// A connection failed, or a reply was not whole.
    Transfer(String),
    /// Another attempt would end the same way.
    Final(String),
}

impl std::fmt::Display for Failure {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Status { code, .. } => write!(f, "the hub answered HTTP {code}"),
            Self::Transfer(cause) | Self::Final(cause) => f.write_str(cause),
        }
    }
}

/// What the hub says of a file.
pub(super) struct Head {
    pub(super) commit: String,
    /// The name of its contents.
    pub(super) etag: Option<String>,
    pub(super) bytes: Option<u64>,
    pub(super) sha256: Option<String>,
}

pub(super) struct Client {
    pub(super) settings: Settings,
    /// Before the second attempt. It doubles with each later one.
    pub(super) pause: Duration,
    has_answered: AtomicBool,
}

impl Client {
    pub(super) fn new(settings: Settings) -> Self {
        Self { settings, pause: Duration::from_millis(500), has_answered: false.into() }
    }

    pub(super) fn url<'a>(&self, segments: impl IntoIterator<Item = &'a str>) -> Url {
        let mut url = self.settings.endpoint.clone();
        url.path_segments_mut().expect("an HTTP address has a path").pop_if_empty().extend(segments);
        url
    }

    /// `attempt` sets its argument if it made progress, which renews the attempts.
    pub(super) fn retry<T>(
        &self,
        mut attempt: impl FnMut(&mut bool) -> Result<T, Failure>,
    ) -> Result<T, Failure> {
        let mut failures = 0;
        loop {
            let mut progressed = false;
            let result = attempt(&mut progressed);
            let asked = match &result {
                Err(Failure::Status { code: 408 | 429 | 500.., retry_after, .. }) => *retry_after,
                Err(Failure::Transfer(_)) => None,
                Ok(_) | Err(Failure::Status { .. } | Failure::Final(_)) => return result,
            };
            failures = if progressed { 1 } else { failures + 1 };
            if failures >= if self.has_answered.load(Ordering::Relaxed) { ATTEMPTS } else { FIRST_ATTEMPTS } {
                return result;
            }
            std::thread::sleep(asked.unwrap_or(self.pause * (1 << (failures - 1))).min(LONGEST_PAUSE));
        }
    }

    /// Follows redirects, but for a HEAD not out of the hub, whose own reply describes the file.
    fn send(&self, method: &str, url: &Url, from_byte: u64) -> Result<Response, Failure> {
        let is_hub = |url: &Url| url.origin() == self.settings.endpoint.origin();
        let mut url = url.clone();
        for _ in 0..REDIRECTS {
            let mut agent = AgentBuilder::new()
                .timeout_connect(Duration::from_secs(30))
                .timeout_read(Duration::from_secs(300))
                .redirects(0)
                .user_agent(concat!("shardwright/", env!("CARGO_PKG_VERSION")));
            if let Some(proxy) = self.settings.proxies.of(&url) {
                let unusable = |_| Failure::Final("the proxy's address must be http://HOST:PORT".into());
                agent = agent.proxy(Proxy::new(proxy).map_err(unusable)?);
            }
            let mut request = agent.build().request_url(method, &url).set("Accept-Encoding", "identity");
            if let Some(token) = self.settings.token.as_ref().filter(|_| is_hub(&url)) {
                request = request.set("Authorization", &format!("Bearer {token}"));
            }
            if from_byte > 0 {
                request = request.set("Range", &format!("bytes={from_byte}-"));
            }
            let reply = match request.call() {
                Ok(reply) | Err(ureq::Error::Status(_, reply)) => reply,
                Err(ureq::Error::Transport(cause)) => return Err(Failure::Transfer(cause.to_string())),
            };
            self.has_answered.store(true, Ordering::Relaxed);
            let next = reply.header("location").and_then(|location| url.join(location).ok());
            match (reply.status(), next) {
                (200..300, _) => return Ok(reply),
                (300..400, Some(next)) if method == "HEAD" && !is_hub(&next) && commit(&reply).is_some() => {
                    return Ok(reply);
                }
                (300..400, Some(next)) => url = next,
                (code, _) => {
                    let seconds = reply.header("retry-after").and_then(|seconds| seconds.parse().ok());
                    return Err(Failure::Status {
                        code,
                        reason: reply.header("x-error-code").map(String::from),
                        commit: commit(&reply),
                        retry_after: seconds.map(Duration::from_secs),
                    });
                }
            }
        }
        Err(Failure::Final("the hub redirects without end".into()))
    }

    pub(super) fn head(&self, url: &Url) -> Result<Head, Failure> {
        let reply = self.retry(|_| self.send("HEAD", url, 0))?;
        let tag = |name| {
            let tag = reply.header(name)?.trim_start_matches("W/").trim_matches('"');
            let is_name = !tag.is_empty() && tag.bytes().all(|c| c.is_ascii_alphanumeric() || c == b'-');
            is_name.then(|| tag.to_owned())
        };
        // A redirect's own tag and length are not the file's.
        let is_file = reply.status() < 300;
        let bytes = reply.header("x-linked-size").or(reply.header("content-length").filter(|_| is_file));
        Ok(Head {
            commit: commit(&reply).ok_or_else(|| self.no_hub())?,
            etag: tag("x-linked-etag").or(tag("etag").filter(|_| is_file)),
            bytes: bytes.and_then(|bytes| bytes.parse().ok()),
            sha256: tag("x-linked-etag").filter(|tag| is_hex(tag, 64)),
        })
    }

    pub(super) fn no_hub(&self) -> Failure {
        let endpoint = self.settings.endpoint.origin().ascii_serialization();
        Failure::Final(format!("{endpoint} names no commit, so it is not a Hugging Face hub"))
    }

    pub(super) fn json<T: serde::de::DeserializeOwned>(&self, url: &Url) -> Result<T, Failure> {
        self.retry(|_| {
            let reader = std::io::BufReader::new(self.send("GET", url, 0)?.into_reader());
            serde_json::from_reader(reader).map_err(|cause| match cause.is_io() {
                true => Failure::Transfer(cause.to_string()),
                false => self.no_hub(),
            })
        })
    }

    /// Completes `file`, which may hold the start already. It is never cut short, and each byte is written at its own
    /// offset, so two writers do no harm on a file system that ignores locks.
    pub(super) fn download(
        &self,
        url: &Url,
        name: &str,
        bytes: Option<u64>,
        mut file: &File,
    ) -> Result<(), Failure> {
        let local = |cause| Failure::Final(format!("cannot write to the cache: {cause}"));
        // The bar draws itself only on a terminal.
        let bar =
            bytes.filter(|&bytes| bytes >= LARGE_BYTES).map_or_else(ProgressBar::hidden, ProgressBar::new);
        let style = ProgressStyle::with_template("{msg} {wide_bar} {bytes}/{total_bytes}");
        let bar = bar.with_style(style.expect("the template is valid")).with_message(name.to_owned());
        self.retry(|progressed| {
            let had = file.metadata().map_err(local)?.len();
            if bytes.is_some_and(|bytes| had >= bytes) {
                return Ok(());
            }
            let reply = self.send("GET", url, had)?;
            let start = if reply.status() == 206 { had } else { 0 };
            bar.set_position(file.seek(SeekFrom::Start(start)).map_err(local)?);
            let copied = std::io::copy(&mut bar.wrap_read(reply.into_reader()), &mut file);
            let have = file.metadata().map_err(local)?.len();
            *progressed = have > had;
            match (copied, bytes) {
                (Err(cause), _) if cause.kind() == std::io::ErrorKind::StorageFull => Err(local(cause)),
                (Err(cause), _) => Err(Failure::Transfer(cause.to_string())),
                (Ok(_), Some(bytes)) if have < bytes => {
                    Err(Failure::Transfer(format!("only {have} of its {bytes} bytes came")))
                }
                (Ok(_), _) => Ok(()),
            }
        })
    }
}

fn commit(reply: &Response) -> Option<String> {
    reply.header("x-repo-commit").filter(|commit| is_commit(commit)).map(String::from)
}
