//! What one tenant cannot do to another. `SECURITY.md` cites these tests by name.

mod colleagues;
mod gateway;
mod networks;
mod ports;

/// Returns a script that starts a web server in the background, and waits until it answers. The
/// server listens at `port` on every address, and its page is the workload's name.
fn serve(port: &str) -> String {
    format!(
        "mkdir -p www; echo $ALLOT_WORKLOAD > www/index.html; busybox httpd -f -p {port} -h www &
         until busybox wget -qO /dev/null http://127.0.0.1:{port} 2> /dev/null; do sleep 0.1; done"
    )
}

/// Returns a script that fetches the page of each `HOST:PORT`, and prints them all on one line. It
/// prints `closed` for a target that does not answer within two seconds.
fn fetch(targets: &[&str]) -> String {
    let fetch_one =
        "busybox timeout 2 busybox wget -qO- http://$target/ 2> /dev/null || echo closed";
    format!("echo $(for target in {}; do {fetch_one}; done 2> /dev/null)", targets.join(" "))
}
