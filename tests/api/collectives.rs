use weft::{AtomicOp, Caps, Errno};

use crate::{done, outcome, query};

#[test]
fn three_members_run_every_collective() {
    let open = || query("shm", Caps::MSG | Caps::COLLECTIVE).open().unwrap().into_shared();
    let endpoints = [open(), open(), open()];
    let addresses = endpoints.each_ref().map(|endpoint| endpoint.address().unwrap());
    let take_part = |rank: usize| {
        let endpoint = &endpoints[rank];
        // Peers are numbered in another order than the ranks.
        endpoint.insert(&addresses[2]).unwrap();
        let members = addresses.each_ref().map(|address| endpoint.insert(address).unwrap());
        let group = done(endpoint.join(&members));
        assert_eq!((group.rank(), group.size()), (rank, 3));

        let own = rank as i32;
        let data = [own, 10 + own, 20 + own];
        let at =
            |root: usize, expected: &[i32]| if rank == root { expected.to_vec() } else { vec![] };
        done(endpoint.barrier(group));
        assert_eq!(done(endpoint.broadcast(group, 1, &data)), [1, 11, 21]);
        assert_eq!(done(endpoint.allreduce(group, AtomicOp::SUM, &data)), [3, 33, 63]);
        assert_eq!(done(endpoint.reduce(group, 2, AtomicOp::MAX, &data)), at(2, &[2, 12, 22]));
        assert_eq!(done(endpoint.reduce_scatter(group, AtomicOp::SUM, &data)), [3 + 30 * own]);
        assert_eq!(done(endpoint.allgather(group, &[own as f64])), [0.0, 1.0, 2.0]);
        assert_eq!(done(endpoint.gather(group, 0, &data[..2])), at(0, &[0, 10, 1, 11, 2, 12]));
        assert_eq!(done(endpoint.scatter(group, 1, &data)), [1 + 10 * own]);
        assert_eq!(done(endpoint.alltoall(group, &data)), [0, 1, 2].map(|from| from + 10 * own));

        let uneven = outcome(endpoint.alltoall(group, &data[..2])).unwrap_err();
        assert!(uneven.to_string().contains("3 members cannot share 2 elements"));
        assert_eq!(
            outcome(endpoint.broadcast(group, 3, &data)).unwrap_err().errno(),
            Errno::EINVAL
        );
        done(endpoint.barrier(group));
        endpoint.leave(group).unwrap();
        assert_eq!(outcome(endpoint.barrier(group)).unwrap_err().errno(), Errno::EINVAL);
    };
    std::thread::scope(|scope| {
        for rank in 0..3 {
            scope.spawn(move || take_part(rank));
        }
    });
}
