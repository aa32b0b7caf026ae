//! What one member or one project cannot do to the store of uploads.

use allot_bus::service::Bus;
use allot_bus_schemas::{ErrorCode, UploadPart, limits::UPLOAD_PART_BYTES, question};
use allot_client::Client;
use allot_domain::ProjectId;
use allot_event_log::uploads::Uploads;
use sha2::{Digest, Sha256};

use crate::system::cluster::Cluster;

async fn uploads_of(cluster: &Cluster) -> Uploads {
    Uploads::new(&Bus::connect(&cluster.control_config().bus, "test").await.unwrap())
}

#[tokio::test(flavor = "multi_thread")]
async fn a_colleague_can_neither_spoil_an_upload_nor_plant_one() {
    let cluster = Cluster::start("--nodes 1 --hollow");
    let ann = cluster.robot("ann", "ai-practitioner", "project/default").client().await;
    let amy = cluster.robot("amy", "ai-practitioner", "project/default").client().await;
    let parts = [vec![1; UPLOAD_PART_BYTES], vec![2; 100]];
    let forged = [vec![3; UPLOAD_PART_BYTES], vec![4; 100]];
    let sha256 = hex::encode(Sha256::digest(parts.concat()));
    let store = async |client: &Client, part: usize, parts: &[Vec<u8>]| {
        let part = UploadPart {
            project: "default".into(),
            sha256: sha256.clone(),
            part: part as u32,
            data: parts[part].clone(),
        };
        client
            .ask_all(question::Kind::StoreUpload(part))
            .await
            .map(drop)
            .map_err(|refusal| refusal.code())
    };
    assert_eq!(
        [store(&amy, 0, &forged).await, store(&amy, 1, &forged).await],
        [Ok(()), Err(ErrorCode::Invalid)]
    );
    assert_eq!([store(&ann, 0, &parts).await, store(&ann, 1, &parts).await], [Ok(()); 2]);
    assert_eq!(
        [store(&amy, 0, &forged).await, store(&amy, 1, &forged).await],
        [Err(ErrorCode::Invalid); 2]
    );
    assert_eq!([store(&amy, 0, &parts).await, store(&amy, 1, &parts).await], [Ok(()); 2]);

    let project = ProjectId(cluster.ask("project describe default")["id"].as_u64().unwrap());
    assert!(uploads_of(&cluster).await.read(project, &sha256, 0).await.unwrap() == parts[0]);
}

#[tokio::test(flavor = "multi_thread")]
async fn projects_that_take_all_they_can_still_leave_room_for_another() {
    let cluster = Cluster::start("--nodes 1 --hollow");
    // Half of this store is for uploads: 16 parts.
    let uploads = uploads_of(&cluster).await.within(Some(32 * UPLOAD_PART_BYTES as u64 + 100_000));
    let mut taken = Vec::new();
    for project in [1, 2, 3].map(ProjectId) {
        let mut part = 0;
        while uploads
            .store(project, &"0".repeat(64), part, vec![0; UPLOAD_PART_BYTES])
            .await
            .is_ok()
        {
            part += 1;
        }
        taken.push(part);
    }
    assert_eq!(taken, [8, 4, 2]);
}
