/* unload LIBRARY: dlclose the library while its thread serves an open endpoint, and carry on. */
#include <assert.h>
#include <dlfcn.h>
#include <stdio.h>
#include <unistd.h>

#include <rdma/fi_endpoint.h>

static void use_and_unload(const char *path)
{
    void *library = dlopen(path, RTLD_NOW);
    assert(library);
    __typeof__(fi_getinfo) *getinfo = dlsym(library, "fi_getinfo");
    __typeof__(fi_fabric) *open_fabric = dlsym(library, "fi_fabric");

    struct fi_ep_attr kind = { .type = FI_EP_RDM };
    struct fi_fabric_attr provider = { .prov_name = "tcp" };
    struct fi_info hints = { .ep_attr = &kind, .fabric_attr = &provider }, *info;
    struct fid_fabric *fabric;
    struct fid_domain *domain;
    struct fid_cq *queue;
    struct fid_av *vector;
    struct fid_ep *endpoint;
    assert(!getinfo(FI_VERSION(2, 6), "127.0.0.1", NULL, FI_SOURCE, &hints, &info));
    assert(!open_fabric(info->fabric_attr, &fabric, NULL));
    assert(!fi_domain(fabric, info, &domain, NULL));
    assert(!fi_cq_open(domain, &(struct fi_cq_attr){ 0 }, &queue, NULL));
    assert(!fi_av_open(domain, &(struct fi_av_attr){ 0 }, &vector, NULL));
    assert(!fi_endpoint(domain, info, &endpoint, NULL));
    assert(!fi_ep_bind(endpoint, &queue->fid, FI_SEND | FI_RECV));
    assert(!fi_ep_bind(endpoint, &vector->fid, 0));
    assert(!fi_enable(endpoint));

    assert(!dlclose(library));
    /* Long enough for the thread to wake several times. */
    usleep(100000);
}

int main(int argc, char **argv)
{
    assert(argc == 2);
    use_and_unload(argv[1]);
    use_and_unload(argv[1]);
    puts("unloading the library is safe");
    return 0;
}
