//! The store of uploads is shared, so it must protect colleagues and projects from each other.

use allot_bus::service::Bus;
use allot_bus_schemas::{ErrorCode, UploadPart, limits::UPLOAD_PART_BYTES, question};
use allot_client::Client;
use allot_domain::ProjectId;
use allot_event_log::uploads::Uploads;
use sha2::{Digest, Sha256};

use crate::system::cluster::Cluster;

/// Opens the store directly, with the control service's credentials.
async fn uploads_of(cluster: &Cluster) -> Uploads {
    Uploads::new(&Bus::connect(&cluster.control_config().bus, "test").await.unwrap())
}

#[tokio::test(flavor = "multi_thread")]
async fn a_colleague_can_neither_spoil_an_upload_nor_plant_one() {
    let cluster = Cluster::start("--nodes 1 --hollow");
    let ann = cluster.service_account("ann", "ai-practitioner", "project/default").client().await;
    let amy = cluster.service_account("amy", "ai-practitioner", "project/default").client().await;
    let genuine = [vec![1; UPLOAD_PART_BYTES], vec![2; 100]];
    let forged = [vec![3; UPLOAD_PART_BYTES], vec![4; 100]];
    let sha256 = hex::encode(Sha256::digest(genuine.concat()));

    // `store` sends each part under the genuine upload's digest, and returns the outcome of each.
    let store = async |client: &Client, parts: &[Vec<u8>]| {
        let mut outcomes = Vec::new();
        for (index, data) in parts.iter().enumerate() {
            let part = UploadPart {
                project: "default".into(),
                sha256: sha256.clone(),
                part: index as u32,
                data: data.clone(),
            };
            let answer = client.ask_all(question::Kind::StoreUpload(part)).await;
            outcomes.push(answer.map(|_| ()).map_err(|refusal| refusal.code()));
        }
        outcomes
    };

    // Only a whole upload has a digest, so a forgery is noticed at its last part. What the forgery
    // leaves behind does not block the genuine upload.
    assert_eq!(store(&amy, &forged).await, [Ok(()), Err(ErrorCode::Invalid)]);
    assert_eq!(store(&ann, &genuine).await, [Ok(()); 2]);

    // Once the upload is complete, its parts can be sent again, but not replaced.
    assert_eq!(store(&amy, &forged).await, [Err(ErrorCode::Invalid); 2]);
    assert_eq!(store(&amy, &genuine).await, [Ok(()); 2]);

    let project = ProjectId(cluster.ask("project describe default")["id"].as_u64().unwrap());
    let first_part = uploads_of(&cluster).await.read(project, &sha256, 0).await.unwrap();
    // `assert_eq!` would print the whole part on a failure.
    assert!(first_part == genuine[0]);
}

#[tokio::test(flavor = "multi_thread")]
async fn projects_that_take_all_they_can_still_leave_room_for_another() {
    let cluster = Cluster::start("--nodes 1 --hollow");
    // The bus's store has room for 32 parts here, and uploads may use half of it.
    let max_store_bytes = 32 * UPLOAD_PART_BYTES as u64 + 100_000;
    let uploads = uploads_of(&cluster).await.within(Some(max_store_bytes));
    let sha256 = "0".repeat(64);

    let mut parts_per_project = Vec::new();
    for project in [1, 2, 3].map(ProjectId) {
        let mut stored = 0;
        while uploads.store(project, &sha256, stored, vec![0; UPLOAD_PART_BYTES]).await.is_ok() {
            stored += 1;
        }
        parts_per_project.push(stored);
    }
    // A project may hold no more than it leaves free, so each gets half of what remains.
    assert_eq!(parts_per_project, [8, 4, 2]);
}
