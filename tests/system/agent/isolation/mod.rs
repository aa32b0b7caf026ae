//! What one tenant cannot do to another. `SECURITY.md` names these tests.

mod colleagues;
mod networks;
mod ports;

/// A script that starts serving the workload's name at this port, on every address.
fn serve(port: &str) -> String {
    format!(
        "mkdir -p www; echo $ALLOT_WORKLOAD > www/index.html; busybox httpd -f -p {port} -h www &
         until busybox wget -qO /dev/null http://127.0.0.1:{port} 2> /dev/null; do sleep 0.1; done"
    )
}

/// A script that prints, on one line, what each `HOST:PORT` answers, or `closed`.
fn visit(targets: &[&str]) -> String {
    let fetch = "busybox timeout 2 busybox wget -qO- http://$target/ 2> /dev/null || echo closed";
    format!("echo $(for target in {}; do {fetch}; done 2> /dev/null)", targets.join(" "))
}
