//! The environment variables of Python's hub client, read as it reads them.

use std::path::PathBuf;

use url::Url;

pub(super) struct Settings {
    pub(super) cache: PathBuf,
    pub(super) endpoint: Url,
    pub(super) token: Option<String>,
    /// The variable that forbids the network.
    pub(super) offline: Option<&'static str>,
    pub(super) proxies: Proxies,
}

impl Settings {
    pub(super) fn new(variable: impl Fn(&str) -> Option<String>) -> Result<Self, String> {
        let variable = |name: &str| variable(name).filter(|value| !value.is_empty());
        let home = || std::env::home_dir().and_then(|home| home.into_os_string().into_string().ok());
        let path = |name| {
            variable(name)
                .map(|text| PathBuf::from(&*shellexpand::full_with_context_no_errors(&text, home, variable)))
        };
        let is_on = |name: &&str| {
            variable(name).is_some_and(|value| ["1", "on", "yes", "true"].contains(&&*value.to_lowercase()))
        };

        let hf_home = path("HF_HOME")
            .or_else(|| path("XDG_CACHE_HOME").map(|cache| cache.join("huggingface")))
            .or_else(|| std::env::home_dir().map(|home| home.join(".cache/huggingface")));
        let in_home = |name| hf_home.as_ref().map(|home| home.join(name));
        let cache =
            (path("HF_HUB_CACHE").or_else(|| path("HUGGINGFACE_HUB_CACHE")).or_else(|| in_home("hub")))
                .ok_or("there is no home folder for the download cache; set HF_HOME")?;
        let login = || std::fs::read_to_string(path("HF_TOKEN_PATH").or_else(|| in_home("token"))?).ok();
        let token = variable("HF_TOKEN").or_else(|| variable("HUGGING_FACE_HUB_TOKEN")).or_else(login);
        let endpoint = variable("HF_ENDPOINT").unwrap_or("https://huggingface.co".into());
        let either_case = |name: &str| variable(name).or_else(|| variable(&name.to_uppercase()));
        Ok(Self {
            cache: std::path::absolute(&cache).map_err(|cause| format!("{}: {cause}", cache.display()))?,
            endpoint: Url::parse(&endpoint)
                .ok()
                .filter(|url| matches!(url.scheme(), "http" | "https"))
                .ok_or("HF_ENDPOINT must be an address that starts with https:// or http://")?,
            // A header with any other character would be refused with a message that quotes it.
            token: token
                .map(|token| token.replace(|c: char| !c.is_ascii_graphic(), ""))
                .filter(|token| !token.is_empty() && !is_on(&"HF_HUB_DISABLE_IMPLICIT_TOKEN")),
            offline: ["HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE"].into_iter().find(is_on),
            proxies: Proxies {
                http: either_case("http_proxy").or_else(|| either_case("all_proxy")),
                https: either_case("https_proxy").or_else(|| either_case("all_proxy")),
                exempt: either_case("no_proxy").unwrap_or_default().to_lowercase(),
            },
        })
    }
}

/// ureq would take one proxy for both schemes, and `ALL_PROXY` before the scheme's own.
pub(super) struct Proxies {
    http: Option<String>,
    https: Option<String>,
    /// Hosts, with commas between. Each stands for its subdomains too, and may have a port.
    exempt: String,
}

impl Proxies {
    pub(super) fn of(&self, url: &Url) -> Option<&str> {
        let host = url.host_str()?;
        let with_port = format!("{host}:{}", url.port_or_known_default()?);
        let covers = |entry: &str| {
            let domain = entry.trim_start_matches(['*', '.']);
            let matches = |name: &str| name == domain || name.ends_with(&format!(".{domain}"));
            entry == "*" || matches(host.trim_matches(['[', ']'])) || matches(&with_port)
        };
        let proxy = if url.scheme() == "https" { &self.https } else { &self.http };
        proxy.as_deref().filter(|_| !self.exempt.split(',').map(str::trim).any(covers))
    }
}
