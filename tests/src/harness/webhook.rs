//! A transition rule's webhook, over plain HTTP on loopback.

use std::{
    collections::BTreeSet,
    io::{BufRead, BufReader, Read, Write},
    net::TcpListener,
    sync::{Arc, Mutex},
    thread,
};

use serde_json::{Value, json};

/// A webhook that approves the pods that a scenario names, and refuses the others.
pub struct Webhook {
    pub url: String,
    approved: Arc<Mutex<BTreeSet<String>>>,
    requests: Arc<Mutex<Vec<Value>>>,
}

impl Webhook {
    pub fn start() -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let webhook = Self {
            url: format!("http://{}/check", listener.local_addr().unwrap()),
            approved: Arc::default(),
            requests: Arc::default(),
        };
        let (approved, requests) = (Arc::clone(&webhook.approved), Arc::clone(&webhook.requests));
        // A request can be incomplete, if the agent was killed while sending it.
        let answer = move |stream: std::net::TcpStream| {
            let mut reader = BufReader::new(stream);
            let head: Vec<_> = (&mut reader)
                .lines()
                .map_while(Result::ok)
                .take_while(|line| !line.is_empty())
                .collect();
            let mut body = vec![
                0;
                head.iter()
                    .find_map(|line| line.strip_prefix("content-length: "))?
                    .parse()
                    .ok()?
            ];
            reader.read_exact(&mut body).ok()?;
            requests.lock().unwrap().push(serde_json::from_slice(&body).unwrap());
            let reply = json!({"success": false, "message": "not yet", "finishedNames": *approved.lock().unwrap()}).to_string();
            write!(
                reader.get_mut(),
                "HTTP/1.1 200 OK\r\ncontent-length: {}\r\n\r\n{reply}",
                reply.len()
            )
            .ok()
        };
        thread::spawn(move || listener.incoming().flatten().filter_map(answer).count());
        webhook
    }

    /// Returns the `webhook` field of a rule that calls this server every second.
    pub fn config(&self) -> Value {
        json!({"clientConfig": {"url": self.url, "intervalSeconds": 1}})
    }

    pub fn approve(&self, pod: &str) {
        self.approved.lock().unwrap().insert(pod.into());
    }

    /// Clears the approvals and the recorded requests.
    pub fn reset(&self) {
        self.approved.lock().unwrap().clear();
        self.requests.lock().unwrap().clear();
    }

    pub fn requests(&self) -> Vec<Value> {
        self.requests.lock().unwrap().clone()
    }

    /// Waits for a request about a pod that is not approved yet, and returns that pod's name.
    #[track_caller]
    pub fn next_pod(&self) -> String {
        super::wait_for("a question about a pod", || {
            let (requests, approved) = (self.requests(), self.approved.lock().unwrap());
            let mut names = requests
                .iter()
                .flat_map(|request| request["resources"].as_array().unwrap())
                .map(|pod| pod["name"].as_str().unwrap());
            names.find(|name| !approved.contains(*name)).map(Into::into).ok_or(())
        })
    }
}
