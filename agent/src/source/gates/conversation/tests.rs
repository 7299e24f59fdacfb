//! Tests each form of reply against a real HTTPS server on the loopback interface.

use std::{
    collections::BTreeMap,
    convert::Infallible,
    sync::{Arc, Mutex},
};

use base64::{Engine, engine::general_purpose::STANDARD};
use cgwarden_model::policy::{TransitionRules, transition::Test};
use http_body_util::{BodyExt, Full};
use hyper::{
    Request, Response,
    body::{Bytes, Incoming},
    server::conn::http1,
    service::service_fn,
};
use hyper_util::rt::TokioIo;
use rustls::{ServerConfig, pki_types::PrivatePkcs8KeyDer};
use serde_json::json;
use tokio::net::TcpListener;

use super::*;
use crate::source::gates::client::provider;

/// This reply makes the server leave the request without a response.
const SILENCE: (u16, &str) = (0, "");

/// A webhook that sends its replies in order, and then repeats the last one.
struct Server {
    url: String,
    bundle: String,
    /// Each request's method and target, and its body.
    requests: Arc<Mutex<Vec<(String, Value)>>>,
}

impl Server {
    async fn start(name: &str, replies: &[(u16, &str)]) -> Self {
        let made = rcgen::generate_simple_self_signed([name.to_owned()]).unwrap();
        let key = PrivatePkcs8KeyDer::from(made.signing_key.serialize_der()).into();
        let tls = ServerConfig::builder_with_provider(provider())
            .with_safe_default_protocol_versions()
            .unwrap();
        let acceptor = tokio_rustls::TlsAcceptor::from(Arc::new(
            tls.with_no_client_auth().with_single_cert(vec![made.cert.der().clone()], key).unwrap(),
        ));
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let server = Self {
            url: format!("https://{}", listener.local_addr().unwrap()),
            bundle: STANDARD.encode(made.cert.pem()),
            requests: Arc::default(),
        };
        let (requests, replies): (_, Vec<_>) = (
            Arc::clone(&server.requests),
            replies.iter().map(|(status, body)| (*status, (*body).to_owned())).collect(),
        );
        let respond = move |request: Request<Incoming>| {
            let (requests, replies) = (Arc::clone(&requests), replies.clone());
            async move {
                let line = format!("{} {}", request.method(), request.uri());
                let body = serde_json::from_slice(&request.collect().await.unwrap().to_bytes())
                    .unwrap_or_default();
                requests.lock().unwrap().push((line, body));
                let (status, body) =
                    replies[requests.lock().unwrap().len().min(replies.len()) - 1].clone();
                if status == SILENCE.0 {
                    std::future::pending::<()>().await;
                }
                Ok::<_, Infallible>(
                    Response::builder()
                        .status(status)
                        .header("location", "/elsewhere")
                        .body(Full::<Bytes>::from(body))
                        .unwrap(),
                )
            }
        };
        tokio::spawn(async move {
            loop {
                if let Ok(stream) = acceptor.accept(listener.accept().await.unwrap().0).await {
                    tokio::spawn(
                        http1::Builder::new()
                            .serve_connection(TokioIo::new(stream), service_fn(respond.clone())),
                    );
                }
            }
        });
        server
    }

    fn webhook(&self, poll: &str, rest: &str) -> Webhook {
        let Self { url, bundle, .. } = self;
        let config =
            format!("url: '{url}/check', caBundle: '{bundle}', poll: {{url: '{url}/result{poll}}}");
        let rules = TransitionRules::example(&format!(
            "{{name: ask, webhook: {{clientConfig: {{{config}}}, {rest}}}}}"
        ));
        let Test::Webhook(webhook) = &rules.rules[0].test else { panic!() };
        let mut webhook = Webhook::clone(webhook);
        webhook.poll.as_mut().unwrap().interval = Duration::from_millis(10);
        webhook
    }

    fn lines(&self) -> Vec<String> {
        self.requests.lock().unwrap().iter().map(|(line, _)| line.clone()).collect()
    }
}

/// Runs a conversation, and returns the last verdicts on the pods `a` and `b`.
async fn converse(webhook: &Webhook, request_timeout: Duration) -> [Verdict; 2] {
    let pod = |name| json!({"metadata": {"name": name, "labels": {"b": "2", "a.io/x": "say \"hi\""}}, "status": {"podIP": "10.0.0.1", "podIPs": [{"ip": "10.0.0.1"}]}});
    let mut verdicts = BTreeMap::new();
    let on_verdict = |name: &str, verdict| drop(verdicts.insert(name.to_owned(), verdict));
    Conversation {
        webhook,
        rule: "ask",
        stage: Stage::PostCheck,
        request_timeout,
        pods: vec![pod("a"), pod("b")],
        on_verdict,
    }
    .run()
    .await;
    ["a", "b"].map(|name| verdicts[name].clone())
}

async fn ask(webhook: &Webhook) -> [Verdict; 2] {
    converse(webhook, Duration::from_mins(1)).await
}

fn waiting(text: &str) -> Verdict {
    Verdict::Waiting(text.into())
}

#[tokio::test]
async fn one_post_carries_every_pod_with_its_parameters() {
    let server =
        Server::start("127.0.0.1", &[(200, r#"{"success": true, "finishedNames": null}"#)]).await;
    let paths = [
        "status.podIP",
        "metadata.labels['a.io/x']",
        "metadata.labels",
        "status.podIPs",
        "status.absent",
    ];
    let fields = paths.iter().enumerate().map(|(key, path)| {
        format!(r#"{{key: {key}, valueFrom: {{fieldRef: {{fieldPath: "{path}"}}}}}}"#)
    });
    let fixed = "{key: fixed, value: wins, valueFrom: {fieldRef: {fieldPath: status.podIP}}}";
    let webhook = server
        .webhook("'", &format!("parameters: [{fixed}, {}]", fields.collect::<Vec<_>>().join(", ")));
    assert_eq!(ask(&webhook).await, [Verdict::Passed, Verdict::Passed]);

    let (line, body) = server.requests.lock().unwrap()[0].clone();
    let parameters = json!({"fixed": "wins", "0": "10.0.0.1", "1": "say \"hi\"", "2": "a.io/x=\"say \\\"hi\\\"\"\nb=\"2\"", "3": r#"[{"ip":"10.0.0.1"}]"#, "4": ""});
    let resources = ["a", "b"].map(
        |name| json!({"apiVersion": "v1", "kind": "Pod", "name": name, "parameters": parameters}),
    );
    assert_eq!((&*line, body["traceId"].as_str().unwrap().len()), ("POST /check", 36));
    assert_eq!(
        body,
        json!({"traceId": body["traceId"], "ruleName": "ask", "stage": "PostCheck", "resources": resources})
    );
}

#[tokio::test]
async fn a_refusal_passes_the_pods_that_it_names() {
    for field in ["finishedNames", "passed"] {
        let reply = format!(
            r#"{{"success": false, "message": "draining", "poll": true, "{field}": ["b", "stranger"]}}"#
        );
        let server = Server::start("127.0.0.1", &[(202, &reply)]).await;
        assert_eq!(
            ask(&server.webhook("'", "")).await,
            [waiting("the webhook has not approved it: draining"), Verdict::Passed]
        );
        assert_eq!(server.lines(), ["POST /check"]);
    }
}

#[tokio::test]
async fn a_task_is_polled_under_the_right_key_until_it_finishes() {
    for (first, poll, target) in [
        (r#""poll": true, "taskId": "t 1&x", "traceId": "no""#, "'", "/result?task-id=t+1%26x"),
        (r#""async": true, "traceId": "t2""#, "'", "/result?trace-id=t2"),
        (r#""async": true, "taskId": "t3""#, "?v=1', rawQueryKey: id", "/result?v=1&id=t3"),
    ] {
        let first = format!(r#"{{"success": true, {first}}}"#);
        let replies = [
            (200, &*first),
            (200, r#"{"success": true}"#),
            (500, ""),
            (200, "<html>"),
            (200, r#"{"success": true, "finished": true}"#),
        ];
        let server = Server::start("127.0.0.1", &replies).await;
        assert_eq!(ask(&server.webhook(poll, "")).await, [Verdict::Passed, Verdict::Passed]);
        assert_eq!(server.lines()[1..], vec![format!("GET {target}"); 4]);
    }
}

const TASK: (u16, &str) = (200, r#"{"success": true, "poll": true, "taskId": "t"}"#);

#[tokio::test]
async fn names_from_polls_add_up_and_stop_ends_the_task() {
    let replies = [
        TASK,
        (200, r#"{"success": false, "finishedNames": ["a"]}"#),
        (200, r#"{"finished": true, "stop": true, "message": "no"}"#),
    ];
    let server = Server::start("127.0.0.1", &replies).await;
    assert_eq!(
        ask(&server.webhook("'", "")).await,
        [Verdict::Passed, waiting("the webhook has not approved it: no")]
    );
    assert_eq!(server.lines().len(), 3);
}

#[tokio::test]
async fn a_task_that_times_out_only_fails_if_its_polls_do() {
    let failed = Verdict::Failed("the reply has the status 503 Service Unavailable".into());
    for (poll, expected) in [
        ((200, r#"{"success": true}"#), waiting("its task did not finish in 2s")),
        ((503, ""), failed),
    ] {
        let server = Server::start("127.0.0.1", &[TASK, poll]).await;
        assert_eq!(ask(&server.webhook("', timeoutSeconds: 2", "")).await[0], expected);
    }
}

#[tokio::test]
async fn a_bad_reply_is_a_failure_with_its_cause_and_no_second_request() {
    let huge = format!(r#"{{"success": true, "message": "{}"}}"#, "x".repeat(1 << 20));
    for (reply, cause) in [
        ((200, "{\"success\": tru"), "not a JSON object"),
        ((200, "[true]"), "not a JSON object"),
        ((200, r#"{"success": "yes"}"#), "wrong type"),
        ((200, &huge), "larger than 1 MiB"),
        ((500, r#"{"success": true}"#), "status 500"),
        ((307, r#"{"success": true}"#), "status 307"),
        ((200, r#"{"success": true, "poll": true}"#), "no taskId"),
    ] {
        let server = Server::start("127.0.0.1", &[reply]).await;
        let [verdict, _] = ask(&server.webhook("'", "")).await;
        assert!(matches!(&verdict, Verdict::Failed(why) if why.contains(cause)), "{verdict:?}");
        assert_eq!(server.lines().len(), 1);
    }
    let server = Server::start("127.0.0.1", &[TASK]).await;
    let [verdict, _] = ask(&Webhook { poll: None, ..server.webhook("'", "") }).await;
    assert!(matches!(verdict, Verdict::Failed(why) if why.contains("has no poll")));
}

#[tokio::test]
async fn silence_ends_at_the_deadline() {
    let server = Server::start("127.0.0.1", &[SILENCE]).await;
    assert_eq!(
        converse(&server.webhook("'", ""), Duration::from_millis(200)).await[0],
        Verdict::Failed("no reply came in 200ms".into())
    );
}

#[tokio::test]
async fn a_certificate_of_another_issuer_or_name_is_refused() {
    let approval = [(200, r#"{"success": true}"#)];
    let (misnamed, right) =
        (Server::start("other.test", &approval).await, Server::start("127.0.0.1", &approval).await);
    let trusting = |bundle: &str| {
        Server { bundle: bundle.into(), url: right.url.clone(), requests: Arc::default() }
            .webhook("'", "")
    };
    for webhook in [misnamed.webhook("'", ""), trusting(&misnamed.bundle), trusting("Cg==")] {
        let [verdict, _] = ask(&webhook).await;
        assert!(
            matches!(&verdict, Verdict::Failed(why) if why.contains("invalid peer certificate")),
            "{verdict:?}"
        );
    }
    assert_eq!(misnamed.lines().len() + right.lines().len(), 0);
}
